"""Checks one case on one target, in a process of its own: `check.py CASE TARGET FOLDER [--probe]`.

The verdict goes into the folder, since drivers print what they like.
"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np

from gpu_bundle.files import PYTORCH, Arrays, Case, arrays, packed, repeated, unpack
from gpu_bundle.measures import sketch, snr, timed_if_right
from pyqpipe import Error, Generator, Session
from pyqpipe.session import WrongDevice
from pyqpipe.session.drivers import DRIVERS
from pyqpipe.session.language import LANGUAGE

Verdict = dict[str, object]


def _ops(folder: Path, case: Case, session: Session) -> Verdict:
    outputs, faults = session.run(arrays(folder, "inputs")), []
    for name, expected in arrays(folder, "expected").items():
        actual, (op, rtol, atol) = outputs[name], case.ops[name]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            faults.append(f"{op}: {actual.dtype}{list(actual.shape)}, and not {expected.dtype}{list(expected.shape)}")
            continue
        same = np.isclose(actual, expected, rtol, atol, True) if expected.dtype.kind == "f" else actual == expected
        if not same.all():
            at = tuple(np.argwhere(~same)[0].tolist())
            faults.append(f"{op}: {(~same).sum()} of {same.size} differ; at {at}, {actual[at]} and not {expected[at]}")
    return {"result": "WRONG" if faults else "right", "detail": "; ".join(faults)}


def _batch(folder: Path, case: Case, role: str) -> Arrays:
    return {name: repeated(array, case.batch) for name, array in arrays(folder, role).items()}


def _network(folder: Path, case: Case, session: Session, file: Path) -> Verdict:
    inputs, expected = _batch(folder, case, "inputs"), _batch(folder, case, "expected")["cpu"]
    resident = session.to_device(inputs)

    def closeness() -> float:
        [result] = session.run_on_device(resident).values()
        return snr(result.numpy(), expected)

    verdict = timed_if_right(lambda: session.run_on_device(resident), closeness, case.least_snr)
    if verdict["result"] == "right" and session.attached(LANGUAGE):
        [[tokens]] = inputs.values()
        generator, parts = Generator(file, context=len(tokens)), np.split(tokens, [-2, -1])
        logits = np.concatenate([generator.feed(part, all_logits=True) for part in parts])
        if (found := min(snr(logits[None], expected), snr(logits[-2:], expected[0, -2:]))) < case.least_snr:
            return {
                "result": "WRONG",
                "detail": f"{found:.1f} dB through the cache, and {case.least_snr:.1f} are needed",
            }
    return verdict


def _probe(folder: Path, case: Case, session: Session) -> Verdict:
    tensors, expected = session.run(_batch(folder, case, "inputs")), _batch(folder, case, "sketches")
    ratios = {
        name: snr(sketch(tensors[name], case.batch, middle), expected[name]) for name, (_, middle) in case.cuts.items()
    }
    for name, ratio in ratios.items():
        if ratio < case.least_snr:
            detail = f"the first wrong op is {case.cuts[name][0]!r}, with {ratio:.1f} dB"
            return {"result": "WRONG", "detail": detail, "tensors": ratios}
    return {
        "result": "right",
        "detail": f"all {len(ratios)} tensors are right when they are outputs",
        "tensors": ratios,
    }


def check(folder: Path, target: str, scratch: Path, probe: bool) -> Verdict:
    case = Case.load(folder)
    if target == PYTORCH:
        if not importlib.util.find_spec("torch"):
            return {"result": "not run", "detail": "PyTorch is not installed"}
        return importlib.import_module("gpu_bundle.pytorch").check(folder, case)
    driver = DRIVERS[target.partition(":")[0]]
    if obstacle := driver.obstacle(target):
        return {"result": "not run", "detail": obstacle}
    try:
        session = Session(file := unpack(packed(folder, target, probe=probe), scratch))
        if case.ops:
            verdict = _ops(folder, case, session)
        else:
            verdict = _probe(folder, case, session) if probe else _network(folder, case, session, file)
    except WrongDevice as error:
        return {"result": "not run", "detail": error.reason}
    except Error as error:
        return {"result": "FAILED", "detail": str(error)}
    return verdict | {"device": getattr(driver, "name", "the CPU")}


if __name__ == "__main__":
    own, wanted, out, *options = sys.argv[1:]
    Path(out, "verdict.json").write_text(json.dumps(check(Path(own), wanted, Path(out), bool(options))))
