"""Builds programs of fused ops directly, so that tests choose every code, and runs them in NumPy and compiled."""

import dataclasses

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from pyqpipe import Session
from pyqpipe.calibration.probe import returning
from pyqpipe.compiler import build
from pyqpipe.compiler.targets import find_target
from pyqpipe.model import header
from pyqpipe.session.hardware import host_features
from pyqpipe.session.signature import Signature, TensorSpec
from qpipe_dialect import ops, reference
from qpipe_dialect.attributes import to_attribute, write
from qpipe_dialect.context import ir_context
from qpipe_dialect.records import RESIDUAL_STEPS, Quantization, Window
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_dialect.weight_ops import LutToDense, SparseToDense
from qpipe_passes.graph import set_name
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.program import Program


def window(sizes, strides=1, dilations=1, before=0, after=None):
    parts = strides, dilations, before, before if after is None else after
    return Window(tuple(sizes), *(tuple(np.broadcast_to(part, len(sizes)).tolist()) for part in parts))


def windowed(shape, win, channels):
    lengths = (n and (n - win.shrink(axis)) // win.strides[axis] + 1 for axis, n in enumerate(shape[1:-1]))
    return (shape[0], *lengths, channels)


class Cases:
    """Many ops in one program, since a compile costs more than any op. Use it inside `ir_context`."""

    def __init__(self, seed=0):
        self.rng, self.inputs, self.names = np.random.default_rng(seed), {}, []
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            main = func.FuncOp("main", ([], []))
        main.attributes[header.OPSET] = to_attribute(20, signed=True)
        with ir.InsertionPoint(main.add_entry_block()):
            func.ReturnOp([])
        self.program, self._specs = Program(module.operation.clone(ip=False), WeightStore()), []

    def __enter__(self):
        self._place = ir.InsertionPoint(self.program.terminator)
        self._place.__enter__()
        return self

    def __exit__(self, *error):
        self._place.__exit__(*error)
        if not error[0]:
            write(self.program.module, header.SIGNATURE, Signature(tuple(self._specs), ()).to_json())
            self.program = returning(self.program, self.names)
            self.program.module.verify()

    def random(self, shape, dtype):
        if np.dtype(dtype).kind == "f":
            return self.rng.standard_normal(shape).astype(dtype)
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def input(self, shape, dtype=np.float32, dynamic=(), values=None):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = self.random(shape, dtype) if values is None else np.asarray(values, dtype).reshape(shape)
        sizes = [None if axis in dynamic else size for axis, size in enumerate(shape)]
        self._specs.append(TensorSpec(name, np.dtype(dtype).name, tuple(size or "?" for size in sizes)))
        return self.program.body.add_argument(tensor_type(sizes, dtype), ir.Location.name(name))

    def weight(self, array, bits=8):
        return self.program.weight("weight", np.asarray(array), bits)

    def affine(self, codes, block, zero_point=None, bits=8, scale=0.01, scale_type=np.float32):
        """`codes` and `zero_point` are arrays or values; a zero point of True is random."""
        codes = self.weight(codes, bits) if isinstance(codes, np.ndarray) else codes
        counts = [-(-length // size) if size else 1 for length, size in zip(shape_of(codes), block, strict=True)]
        scales = self.weight((self.rng.uniform(0.5, 1, counts) * scale).astype(scale_type))
        if zero_point is True:
            zero_point = self.weight(self.random(counts, dtype_of(codes)) >> 8 - bits, bits)
        kind = tensor_type(shape_of(codes), np.float32)
        mask = getattr(codes.owner, "mask", None) if zero_point is not None else None
        return ops.AffineDequantize(codes, scales, zero_point, to_attribute(block), kind, mask=mask).output

    def table(self, shape, block, bits, dtype=np.float16, length=1, indices=None, table=None):
        counts = [-(-size // step) if step else 1 for size, step in zip(shape, block, strict=True)]
        if table is None:
            table = self.weight((self.random((*counts, 2**bits, length), np.float32) / 8).astype(dtype))
        if indices is None:
            indices = self.weight(self.random((-(-shape[0] // length), *shape[1:]), np.uint8) >> 8 - bits, bits)
        return LutToDense(indices, table, to_attribute(block), to_attribute(0), tensor_type(shape, np.float32)).output

    def sparse(self, shape, dtype, bits=8):
        mask = self.rng.random(shape) < 0.4
        values = self.random(int(mask.sum()), dtype)
        stored = self.weight(values >> 8 - bits if bits < 8 else values, bits)
        return SparseToDense(self.weight(mask.astype(np.uint8), 1), stored, tensor_type(shape, dtype)).output

    def quantization(self, dtype, scale):
        return Quantization(np.dtype(dtype).name, float(np.float32(scale)), int(self.random((), dtype)))

    def extras(self, steps, shape, actual=None):
        """The vectors, the residual and the result's type for an epilogue."""
        vectors = [self.weight(self.random(shape[-1:], np.float32)) for step in steps if step.kind in ("add", "mul")]
        dynamic = [axis for axis, size in enumerate(shape) if size is None]
        residuals = [
            self.input(actual or shape, step.quantization.dtype if step.quantization else np.float32, dynamic)
            for step in steps
            if step.kind in RESIDUAL_STEPS
        ]
        dtype = steps[-1].quantization.dtype if steps and steps[-1].kind == "quantize" else np.float32
        return vectors, residuals[0] if residuals else None, tensor_type(shape, dtype)

    def contraction(self, source, weight, steps=(), coding=None, win=None, groups=1, transposed=False, actual=None):
        """`coding` is a Quantization, or a run-time scale and zero point."""
        columns = shape_of(weight)[0 if win or transposed else 1]
        shape = windowed(shape_of(source), win, columns) if win else (*shape_of(source)[:-1], columns)
        vectors, residual, kind = self.extras(steps, shape, actual)
        named = {"epilogue": to_attribute(steps)}
        if isinstance(coding, tuple):
            named["input_scale"], named["input_zero_point"] = coding
        if win:
            op = ops.Conv(source, weight, vectors, residual, to_attribute(win), to_attribute(groups), kind, **named)
        else:
            op = ops.MatMul(source, weight, vectors, residual, kind, **named)
        write(op, "transposed", transposed or None)
        write(op, "quantization", coding if isinstance(coding, Quantization) else None)
        return op.output

    def dynamic_quantize(self, source, leading):
        shape = shape_of(source)
        kinds = (shape, np.uint8), (shape[:leading], np.float32), (shape[:leading], np.uint8)
        codes, *coding = ops.DynamicQuantize(source, *(tensor_type(*kind) for kind in kinds)).results
        return codes, tuple(coding)

    def named(self, name):
        """The ops that are made inside it have this node name."""
        return ir.Location.name(name)

    def add(self, name, value):
        set_name(value, name)
        self.names.append(name)

    def expected(self):
        """By each op's meaning in NumPy."""
        with ir_context():
            values = dict(zip(self.program.body.arguments, self.inputs.values(), strict=True))
            for op in self.program.ops()[:-1]:
                results = reference.evaluate(op, values.__getitem__, self.program.store)
                values.update(zip(op.results, results, strict=True))
            return {
                name: values[value] for name, value in zip(self.names, self.program.terminator.operands, strict=True)
            }

    def compile(self, isa):
        """With the instruction set's own instructions if this machine has them, and else in plain arithmetic."""
        plain = isa in ISAS and not set(ISAS[isa].features) <= host_features()
        return build(self.program, dataclasses.replace(find_target("cpu"), isa=isa), plain=plain)

    def run(self, isa, threads=2):
        return Session(self.compile(isa), threads).run(self.inputs)
