"""Replaces the ONNX ops, but for the forms that IREE is known to get right."""

from dataclasses import dataclass

from torch_mlir import ir

from qpipe_dialect.errors import Error
from qpipe_dialect.tensors import is_tensor
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import before, node_name, users
from qpipe_passes.lower.onnx.forms import is_left_to_iree, why_refused
from qpipe_passes.lower.onnx.known import Known
from qpipe_passes.lower.onnx.node import LOWERINGS, Graph, Node
from qpipe_passes.lower.state import Lowering
from qpipe_passes.lower.tensor import Tensor
from qpipe_passes.onnx_ops import OnnxOp, view
from qpipe_passes.program import Program


def _lower(graph: Graph, op: OnnxOp) -> None:
    if reason := why_refused(op.op_type, op.onnx_attributes):
        raise Error(f"node {node_name(op)!r} ({op.op_type}) cannot be compiled: {reason}. Replace it in the model.")
    with before(op):
        node = Node(graph, op)
        results = LOWERINGS[op.op_type].function(node, *node.inputs, **op.onnx_attributes)
        for old, new in zip(op.results, [results] if isinstance(results, Tensor) else results, strict=False):
            if is_tensor(old):
                graph.bind(old, new)


@dataclass(frozen=True)
class LowerOnnx(Pass):
    name = "lower-onnx"

    everything: bool = False  # leave no form to IREE
    native: bool = False  # the same, for `fuse-loops` and `link-kernels`

    def _is_ours(self, graph: Graph, op: OnnxOp) -> bool:
        if isinstance(op, onnx_ops.Constant):
            return False
        on_host = any(isinstance(graph.tensors.get(value), Known) for value in op.operands)
        return self.everything or self.native or on_host or not is_left_to_iree(op)

    def _lower_block(self, graph: Graph, block: ir.Block) -> None:
        for op in map(view, list(block)):
            if not isinstance(op, OnnxOp):
                for region in op.regions if op.operation.name.startswith("torch.") else ():
                    self._lower_block(graph, region.blocks[0])
            elif self._is_ours(graph, op):
                _lower(graph, op)

    def __call__(self, program: Program) -> None:
        graph = Graph(program, self._lower_block, native=Lowering(program) if self.native else None)
        for function in program.functions:
            self._lower_block(graph, function.regions[0].blocks[0])
        program.sweep()
        for op in program.all_ops():
            if isinstance(op, onnx_ops.Constant) and not any(isinstance(user, OnnxOp) for user in users(op.result)):
                with before(op):
                    graph.bind(op.result, graph.tensor(op.result))
