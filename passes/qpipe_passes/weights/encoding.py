"""The plan for one weight, as it stands in the IR."""

from dataclasses import asdict, dataclass

from torch_mlir import ir

from qpipe_dialect.attributes import read, write
from qpipe_dialect.errors import Error
from qpipe_passes.graph import node_name

ENCODING = "qpipe.encoding"  # on a weight: a WeightPlan


@dataclass(frozen=True)
class WeightPlan:
    method: str
    bits: int
    block: tuple[int, ...]
    symmetric: bool
    signed: bool

    def is_integer(self, output_axis: int) -> bool:
        """Whether the compressed weight will be in integer form."""
        return not any(size for axis, size in enumerate(self.block) if axis != output_axis)

    def attach(self, op: ir.OpView) -> None:
        write(op, ENCODING, asdict(self))

    @staticmethod
    def of(op: ir.OpView) -> "WeightPlan | None":
        fields = read(op, ENCODING)
        try:
            return None if fields is None else WeightPlan(**fields)
        except TypeError:
            wanted = ", ".join(WeightPlan.__dataclass_fields__)
            raise Error(f"{node_name(op)}: {ENCODING} must have the entries {wanted}.") from None
