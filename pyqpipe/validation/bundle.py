"""Writes a bundle: one Python program that holds compiled files, inputs, expected outputs and their tolerances."""

import json
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from importlib.metadata import version
from pathlib import Path

import numpy as np

from pyqpipe.samples import Batch
from pyqpipe.session.compiled import Compiled
from pyqpipe.simulation.metrics import Closeness
from pyqpipe.support.files import StrPath, check_output, writing
from pyqpipe.validation import check_bundle
from pyqpipe.validation.end_to_end import Limits
from qpipe_dialect.errors import Error

SAMPLES = 32

# What `check_bundle` imports, so that the other machine needs no pyqpipe.
_CODE = {
    "qpipe_dialect": "__init__ errors",
    "pyqpipe": "__init__ moved",
    "pyqpipe.session": (
        "__init__ compiled contexts device_arrays devices hardware inputs lifetimes module_files session signature"
    ),
    "pyqpipe.session.drivers": "__init__ base cpu cuda vulkan",
    "pyqpipe.simulation": "__init__ metrics",
    "pyqpipe.support": "__init__ files",
    "pyqpipe.validation": "__init__ check_bundle",
}
_MAIN = "import sys\n\nfrom pyqpipe.validation.check_bundle import main\n\nsys.exit(main())\n"


class Bundle:
    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() != ".pyz":
            raise Error(f"Cannot write {path}: a bundle is a Python program, and its name ends in .pyz.")
        check_output(path)
        self._arrays: dict[str, np.ndarray] = {}
        self._calls: list[dict[str, int]] = []
        self._simulated_to_float: dict[str, Closeness] = defaultdict(Closeness)

    @property
    def is_full(self) -> bool:
        return sum(call["count"] for call in self._calls) >= SAMPLES

    def add(self, batch: Batch, expected: Mapping[str, np.ndarray], simulated: Mapping[str, np.ndarray]) -> None:
        for role, arrays in ("input", batch.inputs), ("float", expected), ("simulated", simulated):
            for name, array in arrays.items():
                self._arrays[check_bundle.member(len(self._calls), role, name)] = array
        for name, array in simulated.items():
            self._simulated_to_float[name].add(array, expected[name])
        self._calls.append({"count": batch.count, "padding": batch.padding})

    def save(self, files: Sequence[Compiled], limits: Callable[[float], Limits], min_snr: float) -> None:
        """The limits are worked out for the samples in the bundle. With no simulation, only `min_snr` holds."""
        least = {spec.name: {"float": min_snr} for spec in files[0].signature.outputs}
        for name, closeness in self._simulated_to_float.items():
            own = limits(closeness.snr)
            least[name] = {"float": max(min_snr, own.to_float), "simulated": own.to_simulated}
        names = {each.target: f"models/{each.target.replace(':', '-')}.vmfb" for each in files}
        manifest = {
            "format": check_bundle.FORMAT,
            "runtime": version("iree-base-runtime"),
            "files": names,
            "calls": self._calls,
            "least_snr": least,
        }
        # A bare ZipInfo has a fixed date, so that the same inputs give the same bytes.
        with writing(self.path) as (temporary,), zipfile.ZipFile(temporary, "w") as archive:
            archive.writestr(zipfile.ZipInfo("__main__.py"), _MAIN)
            for package, modules in _CODE.items():
                for module in modules.split():
                    code = resources.files(package).joinpath(f"{module}.py").read_bytes()
                    archive.writestr(zipfile.ZipInfo(f"{package.replace('.', '/')}/{module}.py"), code)
            archive.writestr(zipfile.ZipInfo(check_bundle.MANIFEST), json.dumps(manifest, indent=2))
            for name, array in self._arrays.items():
                with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
            for compiled in files:
                entry = zipfile.ZipInfo(names[compiled.target])
                with compiled.path.open("rb") as source, archive.open(entry, "w", force_zip64=True) as member:
                    shutil.copyfileobj(source, member)
