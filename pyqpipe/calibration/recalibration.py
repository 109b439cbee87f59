"""`recalibrate`: measures a model with its fake quantization on, so that each range holds the error from upstream."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch_mlir import ir

from pyqpipe.calibration.probe import Probe
from pyqpipe.compiler.targets import find_target
from pyqpipe.loading import Source, load
from pyqpipe.model import Model
from pyqpipe.samples import read_samples
from pyqpipe.samples.progress import track
from pyqpipe.support.progress import waiting
from qpipe_dialect import ops
from qpipe_dialect.attributes import read, write
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.records import Quantization
from qpipe_dialect.tensors import shape_of
from qpipe_passes import onnx_ops
from qpipe_passes.graph import codes_of, defining_op, is_constant, name_of, node_name, producer
from qpipe_passes.numerics.affine import Codes, activation_parameters
from qpipe_passes.op_table import moved_operands
from qpipe_passes.patterns import Chain, channel_axis, find_contractions
from qpipe_passes.plan.records import GROUPS, RANGES, Groups
from qpipe_passes.program import Program


@dataclass
class _Extremes:
    """Of each position along `axis`, or of the whole tensor."""

    axis: int | None
    low: np.ndarray = field(default_factory=lambda: np.array(np.inf, np.float32))
    high: np.ndarray = field(default_factory=lambda: np.array(-np.inf, np.float32))

    def add(self, tensor: np.ndarray) -> None:
        others = tuple(axis for axis in range(tensor.ndim) if axis != self.axis)
        self.low = np.minimum(self.low, tensor.min(others, initial=np.inf))
        self.high = np.maximum(self.high, tensor.max(others, initial=-np.inf))


def _quantized_chains(program: Program) -> list[Chain]:
    fused: dict[ir.OpView, Chain] = {each.op: each for each in find_contractions(program)}
    chains = []
    for op in program.ops():
        if isinstance(op, onnx_ops.Contraction) and isinstance(
            producer(op.input), ops.Dequantize | ops.DynamicDequantize
        ):
            chains.append(fused.get(op) or Chain(op, ()))
    return chains


def _model_input(chain: Chain) -> ir.Value | None:
    """The model's input, if the chain reads it directly, or through factors such as those of equalization."""
    quantize = producer(defining_op(chain.input).operands[0])
    if not isinstance(quantize, ops.Quantize | ops.DynamicQuantize):
        return None
    source, scaling = quantize.input, producer(quantize.input)
    if isinstance(scaling, onnx_ops.Mul) and is_constant(scaling.right):
        source = scaling.left
    return source if producer(source) is None else None


def _first_quantized(program: Program) -> dict[Quantization, list[str]]:
    """The tensors that each of the plan's parameters quantize, less those that they have quantized already."""
    planned, found = set(Groups(program).values()), defaultdict(list)
    on_grid: dict[ir.Value, Quantization | None] = {}
    for op in program.ops():
        grids = {on_grid.get(value) for value in moved_operands(op)}
        if isinstance(op, ops.Dequantize):
            on_grid[op.output] = codes_of(op.output)[1]
        elif len(grids) == 1:
            on_grid.update(dict.fromkeys(op.results, grids.pop()))
        elif isinstance(op, ops.Quantize) and (quantization := op.quantization) in planned:
            name = name_of(op.input)
            if name and on_grid.get(op.input) != quantization:
                found[quantization].append(name)
    return found


def _refresh(program: Program, quantized: dict[Quantization, list[str]], seen: dict[str, _Extremes]) -> None:
    """Tensors that shared their parameters go on sharing them."""
    new = {}
    for old, names in quantized.items():
        symmetric = Codes(8, old.dtype == "int8", symmetric=True)
        codes = Codes(8, symmetric.signed, old.zero_point == (symmetric.low + symmetric.high) // 2)
        low, high = min(seen[name].low.min() for name in names), max(seen[name].high.max() for name in names)
        new[old] = activation_parameters(low, high, codes)
    kept = 0
    for op in program.ops():
        if isinstance(op, ops.Quantize | ops.Dequantize):
            old = op.quantization
            op.quantization = new.get(old, old)
            kept += isinstance(op, ops.Quantize) and old not in new
    write(program.main, GROUPS, {name: new.get(old, old) for name, old in Groups(program).items()} or None)
    if kept:
        program.notices.append(
            f"{kept} tensors keep their scales: they came with the model, and their ranges may stand for activations"
        )


def recalibrate(model: Source, samples: object, *, refresh: bool = False) -> Model:
    """Records the range of each output channel of each quantized contraction, for `channel_ranges` to read.

    A range is that at the end of the contraction's kernel, after its activation and before it is quantized. The model
    computes the same as before, unless `refresh` sets each static scale from the extremes of what it quantizes.
    """
    model = load(model)
    batches = read_samples(samples, model)
    with ir_context():
        program = model.program.copy()
        if not (chains := _quantized_chains(program)):
            raise Error("The model has no quantized activations to recalibrate. Compress it first, with w8a8 say.")
        quantized = _first_quantized(program) if refresh else {}
        inputs = {chain: name_of(value) for chain in chains if (value := _model_input(chain)) is not None}
        seen = {str(name): _Extremes(None) for names in (*quantized.values(), inputs.values()) for name in names}
        for chain in chains:
            axis, shape = channel_axis(chain.op), shape_of(chain.op.result)
            seen[str(name_of(chain.last.result))] = _Extremes(axis if shape and shape[axis] else None)
    with waiting("Compiling for recalibration"):
        probe = Probe(program, list(seen), find_target("cpu"))
    for batch in track(batches, "Recalibrating"):
        for name, tensor in probe.run(batch.inputs).items():
            seen[name].add(batch.unpadded(tensor))
    for name, extremes in seen.items():
        if not np.isfinite([extremes.low, extremes.high]).all():
            raise Error(f"Recalibration found NaN, infinity or no values in {name!r}. Check the samples.")
    with ir_context():
        for chain in chains:
            result = seen[tensor_name := str(name_of(chain.last.result))]
            record: dict[str, object] = {
                "tensor": tensor_name,
                "low": list(np.ravel(result.low)),
                "high": list(np.ravel(result.high)),
            }
            if source := inputs.get(chain):
                record |= {
                    "input": source,
                    "input_low": float(seen[source].low),
                    "input_high": float(seen[source].high),
                }
            write(chain.op, RANGES, record)
        if refresh:
            _refresh(program, quantized, seen)
    program.notices.extend(batches.notices)
    return Model(program, model.sources)


def channel_ranges(model: Source) -> dict[str, dict[str, Any]]:
    """What `recalibrate` recorded, by node.

    `low` and `high` have an entry for each channel of `tensor`. A node that reads one of the model's inputs also has
    `input`, `input_low` and `input_high`.
    """
    program = load(model).program
    with ir_context():
        return {node_name(op): ranges for op in program.ops() if (ranges := read(op, RANGES))}
