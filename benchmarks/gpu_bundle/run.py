"""Checks the cases of this bundle on this machine's GPU, and times its networks beside PyTorch.

It needs Python and NumPy, and PyTorch only for that comparison. The exit code is 0 if something ran and all that ran
is right, 2 for bad arguments, and 1 otherwise.
"""

import argparse
import ctypes.util
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpu_bundle.files import PYTORCH, Case, packed

ROOT = Path(__file__).resolve().parents[1]

Row = dict[str, Any]


def _fits(wheel: Path) -> bool:
    python, abi = wheel.name.split("-")[2:4]
    made_for = int(python.removeprefix("cp3"))
    return made_for == sys.version_info.minor or (abi == "abi3" and made_for < sys.version_info.minor)


def _environment(scratch: Path) -> dict[str, str]:
    """With the bundle's own runtime if it has one, and its Vulkan loader if the machine has none."""
    for wheel in filter(_fits, ROOT.glob("wheels/*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch)
    paths = {"PYTHONPATH": [ROOT, scratch]}
    if not ctypes.util.find_library("vulkan"):
        paths["LD_LIBRARY_PATH"] = [ROOT / "loader"]
    own = {name: [*map(str, first), *filter(None, [os.environ.get(name)])] for name, first in paths.items()}
    return os.environ | {name: os.pathsep.join(parts) for name, parts in own.items()}


class Run:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.end = options, time.monotonic() + options.total
        self.environment, self.rows = _environment(scratch), list[Row]()

    def _process(self, folder: Path, target: str, *options: str) -> Row:
        if (limit := min(self.options.seconds, self.end - time.monotonic())) < 1:
            return {"result": "FAILED", "detail": "no time was left for it"}
        with tempfile.TemporaryDirectory() as out, Path(out, "log").open("w+", errors="replace") as log:
            command = [sys.executable, "-m", "gpu_bundle.check", str(folder), target, out, *options]
            try:
                done = subprocess.run(command, cwd=out, env=self.environment, stdout=log, stderr=log, timeout=limit)
                failure = f"it ended with code {done.returncode}" if done.returncode else ""
            except subprocess.TimeoutExpired:
                failure = f"it did not end in {limit:.0f} s"
            log.seek(0)
            output, verdict = log.read().strip(), Path(out, "verdict.json")
            row = json.loads(verdict.read_text()) if verdict.exists() else {}
        failure = failure or "Khronos's layer reported an error" * ("Validation Error" in output)
        if failure:
            parts = failure, row.get("detail"), output.rpartition("\n")[2][:200]
            row |= {"result": "FAILED", "detail": "; ".join(filter(None, parts))}
        return row | {"output": output[-2000:]}

    def check(self, folder: Path, target: str) -> None:
        start = time.monotonic()
        row = {"case": folder.name, "target": target} | self._process(folder, target)
        wants_probe = row["result"] in ("WRONG", "FAILED") or (self.options.ops and row["result"] == "right")
        if wants_probe and packed(folder, target, probe=True).exists():
            row["probe"] = probe = self._process(folder, target, "--probe")
            row["detail"] += f". Op by op: {probe['detail']}"
            row["result"] = probe["result"] if row["result"] == "right" else row["result"]
        self.rows.append(row | {"seconds": time.monotonic() - start})
        figure = f"{row['ms']:.3f} ms; " if row.get("ms") else ""
        print(f"{folder.name:34} {target:26} {row['result']:8} {figure}{row['detail']}\n", end="", flush=True)

    def save(self) -> None:
        if self.options.json:
            self.options.json.write_text(json.dumps(self.rows, indent=1))


def _summarize(rows: list[Row]) -> None:
    times = {(row["case"], row["target"]): row["ms"] for row in rows if row["result"] == "right" and row.get("ms")}
    for (case, target), own in times.items():
        for other in PYTORCH, f"{target}-portable":
            if other != target and (case, other) in times:
                print(f"{case}: {target} is {times[case, other] / own:.2f} times as fast as {other}")
    for target in dict.fromkeys(row["target"] for row in rows):
        counts = Counter(row["result"] for row in rows if row["target"] == target)
        device = next((f" on {row['device']}" for row in rows if row["target"] == target and "device" in row), "")
        print(f"{target}{device}: {', '.join(f'{count} {result}' for result, count in counts.items())}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["*"], metavar="CASE", help="names, or patterns such as 'kernel-*'")
    parser.add_argument("--target", action="append", default=[], help="only those that start so, which must run")
    parser.add_argument("--seconds", type=float, default=60, help="the limit for each process (default: 60)")
    parser.add_argument("--total", type=float, default=450, help="the limit for all (default: 450)")
    parser.add_argument("--jobs", type=int, default=min(max((os.cpu_count() or 1) // 2, 1), 8), help="for single ops")
    parser.add_argument("--ops", action="store_true", help="checks a network op by op even if its answer is right")
    parser.add_argument("--json", type=Path, metavar="FILE", help="is written again after each network")
    options = parser.parse_args()
    cases = {folder: Case.load(folder) for folder in sorted((ROOT / "cases").iterdir())}
    for pattern in options.cases:
        if not any(fnmatch.fnmatch(folder.name, pattern) for folder in cases):
            parser.error(f"no case matches {pattern!r}; they are the folders in {ROOT / 'cases'}")
    chosen = [
        (folder, target)
        for folder, case in sorted(cases.items(), key=lambda item: item[1].batch)
        for target in case.targets
        if any(fnmatch.fnmatch(folder.name, pattern) for pattern in options.cases)
        and target.startswith(tuple(options.target) or "")
    ]
    for wanted in options.target:
        if not any(target.startswith(wanted) for _, target in chosen):
            parser.error(f"none of these cases has a file for {wanted!r}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    for package in {wheel.name.partition("-")[0] for wheel in ROOT.glob("wheels/*.whl")}:
        if not any(map(_fits, ROOT.glob(f"wheels/{package}-*.whl"))):
            version = f"3.{sys.version_info.minor}"
            parser.error(f"it has no {package} for Python {version}; make it with GPU_PYTHON={version}")
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(options, Path(scratch))
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda each: run.check(*each), [each for each in chosen if cases[each[0]].ops]))
        for folder, target in chosen:  # one at a time, since these are timed
            run.save()
            if cases[folder].network:
                run.check(folder, target)
        run.save()
    _summarize(run.rows)
    results = {row["result"] for row in run.rows}
    ours_ran = any(row["result"] == "right" and (row["target"] != PYTORCH or options.target) for row in run.rows)
    return 0 if ours_ran and results <= ({"right"} if options.target else {"right", "not run"}) else 1
