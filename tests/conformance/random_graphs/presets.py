"""Judges compressed graphs against their simulation, by the limits of `pyqpipe.validate`."""

import pyqpipe
from conformance.judging import RIGHT, WRONG, Verdict, merged_feeds
from conformance.merging import merge, prefix


def against_simulation(cases, target):
    model, feeds = pyqpipe.load(merge([case.model for case in cases]), check_float=False), merged_feeds(cases)
    small = pyqpipe.compress(model, cases[0].recipe, calibration=feeds)
    (report,) = pyqpipe.validate(small, model, feeds, target).targets
    if report.compiler is None:
        raise RuntimeError(f"{target} does not run here")
    faults = {
        each.output: f"{each.compiled_to_simulated:.1f} dB, and not {each.limits.to_simulated:.1f}"
        for each in report.compiler.outputs
        if each.compiled_to_simulated < each.limits.to_simulated
    }
    faults |= {each.tensor: str(each) for each in report.compiler.ops if not each.passed}
    own = [
        [f"{name}: {fault}" for name, fault in faults.items() if prefix(index) in name] for index in range(len(cases))
    ]
    if sum(map(len, own)) < len(faults):  # A pass made the tensor, and its name does not tell whose it is.
        return Verdict(WRONG, str(faults))
    return [
        Verdict(WRONG, found[0].replace(prefix(index), "")) if found else Verdict(RIGHT)
        for index, found in enumerate(own)
    ]
