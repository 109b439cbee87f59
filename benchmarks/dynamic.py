"""Times one MiniLM with a dynamic batch and length beside builds for each fixed length, all in `w8a8`.

python benchmarks/dynamic.py --models DIR --data DIR
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import pyqpipe
from datasets import prepare
from timing import interleaved_medians, processor

LENGTHS = (16, 128, 384)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds minilm-dynamic.onnx")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--step", nargs="+", choices=("build", "time"), default=("build", "time"))
    parser.add_argument("--rounds", type=int, default=25, help="turns that each contestant gets (default: 25)")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    arrays = dict(np.load(prepare("minilm", "calib", options.data, options.work)))
    paths = {length: options.work / f"minilm.{length or 'any'}.vmfb" for length in (None, *LENGTHS)}

    def resized(length: int) -> dict[str, np.ndarray]:
        return {name: np.tile(array, 3)[:, :length] for name, array in arrays.items()}

    for length, path in paths.items() if "build" in options.step else ():
        model = pyqpipe.load(options.models / "minilm-dynamic.onnx", length and dict.fromkeys(arrays, (1, length)))
        samples = [{name: array[[at]] for name, array in resized(length or 128).items()} for at in range(16)]
        pyqpipe.compile(pyqpipe.compress(model, "w8a8", samples)).save(path)
    for threads in (1, 2) if "time" in options.step else ():
        print(f"{threads} thread{'s' * (threads > 1)}, on {processor()[0]}")
        for length in LENGTHS:
            inputs = {name: array[:1] for name, array in resized(length).items()}
            sessions = {
                "dynamic": pyqpipe.Session(paths[None], threads),
                "fixed": pyqpipe.Session(paths[length], threads),
            }
            calls = {name: partial(session.run, inputs) for name, session in sessions.items()}
            dynamic, fixed = interleaved_medians(calls, options.rounds).values()
            print(f"  {length:3} tokens: {dynamic * 1e3:.2f} ms, fixed {fixed * 1e3:.2f} ms ({dynamic / fixed:.2f})")


if __name__ == "__main__":
    main()
