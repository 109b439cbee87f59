"""What the lowered IR says of a builtin tensor: its sizes, and whose memory it is."""

from collections.abc import Sequence

from torch_mlir import ir

from qpipe_passes.lower.expr import number_in

Size = int | ir.Value


def maker(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def made_by(value: ir.Value, *names: str) -> ir.Operation | None:
    op = maker(value)
    return op if op is not None and op.name in names else None


def segments(op: ir.Operation) -> list[list[ir.Value]]:
    """The op's groups of operands."""
    operands = iter(op.operands)
    return [[next(operands) for _ in range(length)] for length in op.attributes["operandSegmentSizes"]]


def _mixed(fixed: Sequence[int], computed: Sequence[ir.Value]) -> list[Size]:
    rest, dynamic = iter(computed), ir.ShapedType.get_dynamic_size()
    return [next(rest) if number == dynamic else number for number in fixed]


def plain(size: Size) -> Size:
    known = None if isinstance(size, int) else number_in(size)
    return size if known is None else known


def box(op: ir.Operation) -> tuple[list[Size], list[Size]] | None:
    """The offsets and sizes of a slice, unless it has strides or drops axes."""
    part, whole = (op.result, op.operands[0]) if op.name == "tensor.extract_slice" else list(op.operands)[:2]
    if part.type.rank != whole.type.rank or any(stride != 1 for stride in op.attributes["static_strides"]):
        return None
    *_, offsets, sizes, _ = segments(op)
    return _mixed(op.attributes["static_offsets"], offsets), _mixed(op.attributes["static_sizes"], sizes)


def _origin(value: ir.Value, axis: int) -> Size | ir.Value | None:
    """A free size, or else a tensor that has the same."""
    if (op := maker(value)) is None:
        return None
    earlier = sum(size < 0 for size in value.type.shape[:axis])
    match op.name:
        case "tensor.empty":
            return op.operands[earlier]
        case "flow.tensor.tie_shape":
            return op.operands[1 + earlier]
        case "flow.tensor.reshape":
            return segments(op)[2][earlier]
        case "flow.dispatch":
            others = list(op.results)[: ir.OpResult(value).result_number]
            return segments(op)[3][earlier + sum(size < 0 for each in others for size in each.type.shape)]
        case "tensor.extract_slice" if found := box(op):
            return found[1][axis]
        case "tensor.cast":
            return op.operands[0]
        case "tensor.insert_slice":
            return op.operands[1]
        case "linalg.generic" | "linalg.fill":
            return op.operands[len(op.operands) - 1]
    return None


def size_of(value: ir.Value, axis: int) -> Size:
    """The size, or the earliest tensor that has it if no op names it, as with an input."""
    while (size := value.type.shape[axis]) < 0:
        if (found := _origin(value, axis)) is None:
            return value
        if isinstance(found, int) or not isinstance(found.type, ir.RankedTensorType):
            return plain(found)
        value = found
    return int(size)


def memory_of(value: ir.Value) -> ir.Value:
    """The tensor under any casts and reshapes, and under a barrier that only keeps IREE from decoding a constant."""
    while op := made_by(value, "tensor.cast", "flow.tensor.reshape", "util.optimization_barrier"):
        if op.name == "util.optimization_barrier" and not made_by(op.operands[0], "util.global.load", "arith.constant"):
            break
        value = op.operands[0]
    return value
