"""Code that runs when a file is loaded, and refuses a device on which the model would crash or be wrong."""

from collections.abc import Iterable

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import llvm

from qpipe_dialect import ops
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cpu.memory import Buffer
from qpipe_passes.lower.expr import Expr, constant, index, mlir_type
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor, builtin_type, generate, summed

_SUMMED = 2048  # long enough that IREE shares the sum among subgroups


def _cpuid(bindings: list[ir.Value], _: list[Expr]) -> None:
    """Leaf 7, subleaf 1."""
    operands = [constant(number, np.int32).value for number in (7, 1)]
    constraints = "={ax},{ax},{cx},~{bx},~{cx},~{dx}"
    eax = llvm.inline_asm(mlir_type(np.int32), operands, "cpuid", constraints, has_side_effects=True)
    Buffer.of(iree_ops.bytes_of(bindings[0], index(4)), np.int32)[0] = Expr(eax, np.dtype(np.int32))


def has_feature(lowering: Lowering, feature: str) -> Expr:
    """IREE's runtime does not know AVX-VNNI, so for that a kernel asks the processor."""
    if feature != "avxvnni":
        return iree_ops.query_device("hal.cpu", feature, bool, 0)
    with lowering.at_top():
        iree_ops.define_executable("cpuid", 1, 0, _cpuid)
    (eax,) = iree_ops.dispatch("cpuid", index(1), [], [], [builtin_type((1,), np.int32)], [])
    return (Tensor(eax, (1,), np.dtype(np.int32))[0,] & 1 << 4) > 0


def require_features(lowering: Lowering, features: Iterable[str]) -> None:
    """IREE's runtime knows the processor only once it has loaded a kernel, so a model that may have none gets one."""
    has_kernels = any(isinstance(op, ops.MatMul | ops.Conv | ops.Quantize) for op in lowering.program.all_ops())
    with lowering.at_top(), iree_ops.initializer():
        if not has_kernels:
            with lowering.at_top():
                iree_ops.define_executable("empty", 1, 0, lambda *_: None)
            (nothing,) = iree_ops.dispatch("empty", index(1), [], [], [builtin_type((1,), np.int32)], [])
            iree_ops.barrier(nothing)
        for feature in features:
            iree_ops.check(has_feature(lowering, feature), f"this model needs a processor with {feature}")


def require_subgroups(lowering: Lowering, width: int) -> None:
    """IREE takes the width of a Vulkan device's subgroups on trust. With another width, sums lose terms."""
    with lowering.at_top(), iree_ops.initializer():
        terms = generate((2, _SUMMED), np.float32, lambda at: (at[1] + 1).astype(np.int32).astype(np.float32))
        hidden = Tensor(iree_ops.barrier(terms.value), terms.shape, terms.dtype)
        right = summed([(hidden, (0, 1))], (2,), np.float32)[1,].equals(_SUMMED * (_SUMMED + 1) / 2)
        iree_ops.check(right, f"this model needs a GPU with subgroups of {width}, and vulkan:generic does not")
