"""Checks the compiled model in this folder, then times it beside PyTorch's float16 in a CUDA graph.

    python FOLDER [--rounds N] [--json FILE]

It needs only NumPy, PyTorch and IREE's runtime. A wrong result is not timed, and makes the exit code 1.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpu_models import FAMILIES, Samples, repeated
from pyqpipe import Error, Session

HALF_SNR = 30.0  # dB that float16 must keep of the float32 result
_BURST = 10


def snr(actual: np.ndarray, expected: np.ndarray) -> float:
    """Of the worst sample, in dB, so that one wrong row in thousands shows."""
    actual, expected = (np.float64(each).reshape(len(each), -1) for each in (actual, expected))
    noise = np.nan_to_num(np.square(actual - expected).sum(1), nan=1e300, posinf=1e300)
    return float(10 * np.log10(np.square(expected).sum(1) / np.maximum(noise, 1e-30)).min())


def pytorch_call(model: torch.nn.Module, inputs: Samples, on_gpu: bool) -> Callable[[], torch.Tensor]:
    """Without a GPU, it is plain float32."""
    tensors = [torch.from_numpy(array) for array in inputs.values()]
    if not on_gpu:
        return lambda: model(*tensors)
    torch.backends.cudnn.benchmark = True
    model = model.to("cuda", torch.float16, memory_format=torch.channels_last)
    tensors = [each.to("cuda", torch.float16 if each.is_floating_point() else None) for each in tensors]
    tensors = [each.contiguous(memory_format=torch.channels_last) if each.ndim == 4 else each for each in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # the first calls choose algorithms, which a graph cannot hold
        for _ in range(3):
            model(*tensors)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(*tensors)

    def replay(keep: object = (model, tensors)) -> torch.Tensor:  # a graph holds addresses, and no tensors
        graph.replay()
        torch.cuda.synchronize()
        return result

    return replay


def milliseconds(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Medians by the wall clock. The calls take turns, so that a change in the GPU's clock reaches both."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            for _ in range(_BURST):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def measure(folder: Path, rounds: int) -> dict[str, Any]:
    case, session = json.loads((folder / "case.json").read_text()), Session(folder / "model.vmfb")
    family, on_gpu = FAMILIES[case["model"]], session.target.startswith("cuda") and torch.cuda.is_available()
    inputs = family.batch(case["batch"])
    with np.load(folder / "expected.npz") as stored:
        expected = {name: repeated(array, case["batch"]) for name, array in stored.items()}
    resident, theirs = session.to_device(inputs), pytorch_call(family.model(), inputs, on_gpu)

    def ours() -> Any:
        return next(iter(session.run_on_device(resident).values()))

    def checks() -> dict[str, float]:
        return {
            "pyqpipe": snr(ours().numpy(), expected["cpu"]),
            "pytorch": snr(theirs().cpu().numpy(), expected["float"]),
        }

    needed = {"pyqpipe": case["least_snr"], "pytorch": HALF_SNR}
    device = torch.cuda.get_device_name() if on_gpu else "the CPU, in float32"
    report = case | {"target": session.target, "pytorch_on": device, "torch": torch.__version__, "needed": needed}
    report["snr"] = checks()
    if all(report["snr"][name] >= needed[name] for name in needed):
        times = milliseconds({"pyqpipe": ours, "pytorch": theirs}, rounds)
        report["snr"] = checks()  # a race may show only once the GPU is busy
        if all(report["snr"][name] >= needed[name] for name in needed):
            report["ms"] = times
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20, help=f"of {_BURST} timed calls each")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        report = measure(Path(__file__).parent, options.rounds)
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print("{model} at batch {batch}, {recipe} for {target}, beside PyTorch {torch} on {pytorch_on}".format(**report))
    for name, needed in report["needed"].items():
        verdict = (
            f"{report['ms'][name]:.3f} ms"
            if "ms" in report
            else "not timed"
            if report["snr"][name] >= needed
            else "WRONG"
        )
        print(f"  {name}: {verdict} ({report['snr'][name]:.1f} dB, and {needed:.1f} are needed)")
    if "ms" in report:
        print(f"  pyqpipe takes {report['ms']['pyqpipe'] / report['ms']['pytorch']:.2f} times PyTorch's time")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))
    return 0 if "ms" in report else 1


if __name__ == "__main__":
    sys.exit(main())
