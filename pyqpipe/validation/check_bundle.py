"""Runs the compiled files in this bundle on this machine, and compares their outputs with the expected ones.

It needs only NumPy and IREE's runtime. The exit code is 0 if something ran and all that ran is right, 2 for bad
arguments or a damaged bundle, and 1 otherwise.
"""

import argparse
import hashlib
import json
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from pyqpipe.session import Session, WrongDevice
from pyqpipe.session.compiled import Compiled
from pyqpipe.simulation.metrics import Closeness
from qpipe_dialect.errors import Error

FORMAT = 1
MANIFEST = "manifest.json"
_PASSED, _FAILED, _NOT_RUN = "passed", "FAILED", "not run"


def member(call: int, role: str, name: str) -> str:
    return f"calls/{call}/{role}/{quote(name, safe='')}.npy"


def _compare(archive: zipfile.ZipFile, manifest: dict[str, Any], session: Session) -> tuple[str, str]:
    def stored(*key: Any) -> np.ndarray:
        with archive.open(member(*key)) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)

    least: dict[str, dict[str, float]] = manifest["least_snr"]
    closeness: dict[tuple[str, str], Closeness] = defaultdict(Closeness)
    for number, call in enumerate(manifest["calls"]):
        outputs = session.run({spec.name: stored(number, "input", spec.name) for spec in session.signature.inputs})
        for name, actual in outputs.items():
            padded = call["padding"] and actual.shape[:1] == (call["count"] + call["padding"],)
            for role in least[name]:
                closeness[name, role].add(actual[: call["count"]] if padded else actual, stored(number, role, name))
    margin, name, role = min((each.snr - least[name][role], name, role) for (name, role), each in closeness.items())
    figures = f"{name}: {closeness[name, role].snr:.1f} dB against {role}, and {least[name][role]:.1f} are needed"
    return _PASSED if margin >= 0 else _FAILED, figures


def _matches(target: str, wanted: str) -> bool:
    return wanted in (target, target.partition(":")[0])


def _check(path: Path, wanted: Sequence[str], shipped: Sequence[Compiled]) -> Iterator[list[str]]:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        manifest = json.loads(archive.read(MANIFEST))
        if manifest["format"] != FORMAT:
            raise Error(f"{path} has format {manifest['format']}. Run it by itself: python {path}")
        for target, name in manifest["files"].items():
            if wanted and not any(_matches(target, each) for each in wanted):
                continue
            own = [each.path for each in shipped if each.target == target]
            for file in own or [Path(archive.extract(name, folder))]:
                try:
                    result = _compare(archive, manifest, Session(file))
                except WrongDevice as error:
                    result = _NOT_RUN, error.reason
                except Error as error:
                    result = _FAILED, f"{error} The file was made for iree-base-runtime {manifest['runtime']}."
                with open(file, "rb") as stream:
                    yield [path.name, target, hashlib.file_digest(stream, "sha256").hexdigest()[:12], *result]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="*", type=Path, metavar="BUNDLE", help="other bundles to check as well")
    parser.add_argument("--target", action="append", default=[], help="checks only this one, which must run")
    parser.add_argument("--file", action="append", default=[], help="a .vmfb to check in place of the bundle's copy")
    options = parser.parse_args()
    rows: list[list[str]] = []
    try:
        shipped = [Compiled(path) for path in options.file]
        wanted = [*options.target, *(each.target for each in shipped)]
        for path in dict.fromkeys(each.resolve() for each in (Path(sys.argv[0]), *options.bundles)):
            try:
                rows += _check(path, wanted, shipped)
            except (OSError, zipfile.BadZipFile, KeyError, ValueError) as error:
                raise Error(f"{path} is not a whole bundle ({error}). Copy it again.") from None
        for name in wanted:
            if not any(_matches(row[1], name) for row in rows):
                raise Error(f"The bundle has no file for {name}. Write it again with that --target.")
    except Error as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    # Not by `aligned`, since the other machine has no rich.
    table = [["bundle", "target", "SHA-256", "result", "narrowest margin, or reason"], *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))
    results = {row[3] for row in rows}
    return 0 if _PASSED in results and _FAILED not in results and not (wanted and _NOT_RUN in results) else 1
