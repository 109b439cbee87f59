"""`calibrate`: runs the float model on samples, and keeps statistics that serve any recipe."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pyqpipe.calibration.executors import check_executor, collect_in_shards
from pyqpipe.calibration.float_check import guarded, wanted_outputs
from pyqpipe.calibration.probe import Probe
from pyqpipe.compiler.targets import find_target
from pyqpipe.loading import Source, load
from pyqpipe.model import Model, header
from pyqpipe.samples import Samples, read_samples
from pyqpipe.samples.progress import track
from pyqpipe.samples.reservoir import Reservoir
from pyqpipe.support.files import StrPath, writing
from pyqpipe.support.progress import waiting
from qpipe_dialect.attributes import read
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.store import WeightStore, digest
from qpipe_passes.numerics.channels import STORED, Channels
from qpipe_passes.numerics.effects import Effects
from qpipe_passes.numerics.statistics import Statistics
from qpipe_passes.plan.collect import Collector
from qpipe_passes.weights.widen import WidenFloat16

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The statistics of a model's tensors, by their names."""

    tensors: Mapping[str, Statistics]
    samples: int
    source: str  # the digest of the model that they are of
    notices: tuple[str, ...] = ()
    effects: Effects | None = None  # which a search measures once for all its trials. They are not merged or saved

    def merge(self, *others: "Calibration | StrPath") -> "Calibration":
        """The statistics that one run on the samples of all would give. `others` may be saved files."""
        tensors: defaultdict[str, Statistics] = defaultdict(Statistics)
        samples, notices = 0, list[str]()
        for source in self, *others:
            part = _statistics_of(self.source, source)
            samples += part.samples
            notices += part.notices
            for name, statistics in part.tensors.items():
                tensors[name].merge(statistics)
        return Calibration(dict(tensors), samples, self.source, tuple(dict.fromkeys(notices)))

    def save(self, path: StrPath) -> None:
        """Writes a safetensors file that holds the bins in use."""
        store = WeightStore()
        for number, statistics in enumerate(self.tensors.values()):
            used = np.flatnonzero(statistics.counts)
            store.add(f"{number}.range", np.array([statistics.low, statistics.high], np.float32))
            store.add(f"{number}.bins", used.astype(np.uint16))
            store.add(f"{number}.counts", statistics.counts[used])
            for name in STORED if statistics.channels else ():
                store.add(f"{number}.channels.{name}", np.array(getattr(statistics.channels, name)))
        about = {"statistics": FORMAT, "source": self.source, "samples": self.samples, "tensors": list(self.tensors)}
        with writing(path) as (temporary,):
            store.save(temporary, json.dumps(about | {"digest": _digest(about, store)}))

    @staticmethod
    def load(path: StrPath) -> "Calibration":
        if not os.path.isfile(path):
            raise Error(f"{path} is missing. Make it with `pyqpipe calibrate`.")
        store, label = WeightStore.open(Path(path))
        try:
            about, tensors = json.loads(label), {}
            if about["statistics"] != FORMAT:
                raise Error(
                    f"{path} has format {about['statistics']}, and this pyqpipe reads format {FORMAT}. Upgrade pyqpipe."
                )
            if "digest" in about and about.pop("digest") != _digest(about, store):  # the first release wrote none
                raise Error(f"{path} is damaged: its checksum is wrong. Copy it again, or calibrate again.")
            for number, name in enumerate(about["tensors"]):
                low, high = store[f"{number}.range"].tolist()
                tensors[name] = Statistics(low, high)
                tensors[name].counts[store[f"{number}.bins"]] = store[f"{number}.counts"]
                if f"{number}.channels.axis" in store:
                    parts: Any = (store[f"{number}.channels.{field}"] for field in STORED)
                    tensors[name].channels = Channels(*(part if part.ndim else part.item() for part in parts))
            return Calibration(tensors, about["samples"], about["source"])
        except (KeyError, IndexError, TypeError, ValueError):
            raise Error(f"{path} holds no statistics that can be read. Make it with `pyqpipe calibrate`.") from None

    def __repr__(self) -> str:
        return f"<Calibration of {len(self.tensors)} tensors on {self.samples} samples>"


def _digest(about: dict[str, Any], store: WeightStore) -> str:
    names = json.dumps([about, sorted(store)]).encode()
    return digest([np.frombuffer(names, np.uint8), *(store[key] for key in sorted(store))])


def _statistics_of(model_digest: str, source: Calibration | StrPath) -> Calibration:
    calibration = source if isinstance(source, Calibration) else Calibration.load(source)
    if calibration.source != model_digest:
        where = "These statistics are" if source is calibration else f"The statistics in {source} are"
        raise Error(f"{where} of another model. Calibrate this one.")
    return calibration


def _is_statistics_file(source: object) -> bool:
    """A safetensors file has JSON after eight bytes of length. No file of samples does."""
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        with open(source, "rb") as file:
            return file.read(10)[7:] == b'\0{"'
    except OSError:
        return False  # the reader of samples says what is wrong


def is_statistics(source: object) -> bool:
    return isinstance(source, Calibration) or _is_statistics_file(source)


def open_calibration(model: Model, source: object) -> Samples | Calibration | None:
    """Opens what a user gave as `calibration`. The steps after this see batches or statistics, and no paths."""
    if source is None or isinstance(source, Samples):
        return source
    if isinstance(source, Calibration | str | os.PathLike) and is_statistics(source):
        with ir_context():
            return _statistics_of(read(model.program.module, header.SOURCE), source)
    return read_samples(source, model)


def calibrate(model: Source, samples: object, *, executor: Executor | None = None) -> Calibration:
    """`samples` is an iterable of input dicts, arrays or tuples, or a path: an .npz, an .npy or a folder of them.

    An `executor` takes the samples in shards, and gives the same statistics.
    """
    check_executor(executor)
    model = load(model)
    return gather_statistics(model, read_samples(samples, model), executor)


def gather_statistics(
    model: Model,
    batches: Samples,
    executor: Executor | None = None,
    *,
    histograms: bool = True,
    reservoir: Reservoir | None = None,
) -> Calibration:
    """Without `histograms`, they serve only the min/max observer. A `reservoir` is filled on the way."""
    with ir_context():
        WidenFloat16()(program := model.program.copy())
        program.sweep()
        collector, source = Collector(program, histograms=histograms), read(program.module, header.SOURCE)
    with waiting("Compiling for calibration"):
        probe = Probe(program, [*collector.names, *wanted_outputs(model)], find_target("cpu"))
    pending = guarded(model, probe, track(batches, "Calibrating"), batches.notices)
    pending = pending if reservoir is None else reservoir.passing(pending)
    count = collect_in_shards(executor, probe, collector, pending) if executor else 0
    for batch in pending:
        count += batch.count
        collector.add({name: batch.unpadded(tensor) for name, tensor in probe.run(batch.inputs).items()}, batch.count)
    return Calibration(collector.tensors, count, source, tuple(batches.notices))
