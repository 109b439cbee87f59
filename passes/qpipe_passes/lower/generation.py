"""Gives a language model two more functions, which go on from a cache: one for any number of tokens, and one for one.

Both take the tokens and their positions as int32, and then a cache for each layer. `feed` also takes, before the
caches, the rows whose logits are wanted. They are copies of `main`, and share its packed weights.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from qpipe_dialect import ops
from qpipe_dialect.attributes import write
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error, suggest
from qpipe_dialect.tensors import dtype_of, shape_of, tensor_type
from qpipe_dialect.verifiers import CACHE_TYPES
from qpipe_passes import onnx_ops
from qpipe_passes.base import Pass
from qpipe_passes.graph import CHECKED, ORIGINAL, POSITIONS, before, name_of, onnx_op
from qpipe_passes.lower import iree_ops
from qpipe_passes.lower.cache import BLOCK
from qpipe_passes.lower.tensor import Tensor, builtin_type, dynamic_sizes
from qpipe_passes.program import Program, walk


def _attentions(body: ir.Block) -> list[ops.CausalAttention]:
    return [op for op in walk(body) if isinstance(op, ops.CausalAttention)]


@ir_context()
def is_language_model(program: Program) -> bool:
    return bool(_attentions(program.body))


def _argument(body: ir.Block, shape: Sequence[int | None], dtype: np.dtype | type) -> ir.Value:
    return body.add_argument(tensor_type(shape, dtype), ir.Location.unknown())


def _set_tokens(body: ir.Block, tokens: int | None) -> list[ir.Value]:
    """Returns all that is computed from the tokens and their positions. Those lie along axis 1."""
    positions = next((value for op in walk(body) for value in op.results if name_of(value) == POSITIONS), None)
    if positions is None:
        raise Error(
            f"The model has no tensor {POSITIONS!r}, so it cannot go on from a cache. Load its checkpoint again."
        )
    positions.replace_all_uses_with(_argument(body, (1, tokens), np.int32))
    body.arguments[0].set_type(tensor_type((1, tokens), np.int32))
    computed: dict[ir.Value, None] = dict.fromkeys(body.arguments)
    for op in walk(body):
        if any(value in computed for value in op.operands):
            computed.update(dict.fromkeys(op.results))
    for value in computed:
        if len(shape := shape_of(value)) > 1:
            value.set_type(tensor_type((shape[0], tokens, *shape[2:]), dtype_of(value)))
    return list(computed)


def _keep_wanted_rows(body: ir.Block, computed: list[ir.Value]) -> None:
    """After the last attention, no row depends on another."""
    rows, last = _argument(body, (None,), np.int32), _attentions(body)[-1]
    for value in computed:
        if len(shape_of(value)) > 1 and (isinstance(value.owner, ir.Block) or not last.is_before_in_block(value.owner)):
            later = [(use.owner, use.operand_number) for use in value.uses if last.is_before_in_block(use.owner)]
            with ir.InsertionPoint.after(last), last.location:
                wanted = onnx_op("Gather", [value, rows], value.type, axis=1)
            for user, position in later:
                user.operands[position] = wanted


def _add_caches(body: ir.Block, dtype: np.dtype, capacity: int | None) -> None:
    end, positions = body.operations[-1], body.arguments[1]
    results = list(end.operands)
    for op in _attentions(body):
        cache = _argument(body, (capacity, *op.cache_shape(dtype)[1:]), dtype)
        with before(op):
            fields = op.query, op.key, op.value, list(op.rotation), op.heads, op.scale, op.window, op.output.type
            cached = ops.CausalAttention(*fields, updated=cache.type, positions=positions, cache=cache)
        op.output.replace_all_uses_with(cached.output)
        results += cached.results[1:]
    ir.Operation.create("func.return", [], results, ip=ir.InsertionPoint(end))
    end.erase()


def _retype(function: ir.OpView) -> None:
    body = function.regions[0].blocks[0]
    sides = ([value.type for value in side] for side in (body.arguments, body.operations[-1].operands))
    write(function, "function_type", ir.TypeAttr.get(ir.FunctionType.get(*sides)))


def take_buffers(function: ir.OpView) -> None:
    """Gives a lowered copy its own way of being called. IREE's would copy the caches before each write."""
    body = function.regions[0].blocks[0]
    end, first_cache = body.operations[-1], len(body.arguments) - len(body.operations[-1].operands) + 1
    with before(body.operations[0]):
        for number, given in enumerate(body.arguments):
            uses, kind = [(use.owner, use.operand_number) for use in given.uses], given.type
            tensor = iree_ops.import_tensor(
                given, builtin_type(shape_of(given), dtype_of(given)), number >= first_cache
            )
            own = iree_ops.create("torch_c.from_builtin_tensor", [tensor], [kind]).result
            given.set_type(ir.Type.parse("!hal.buffer_view"))
            for user, position in uses:
                user.operands[position] = own
    with before(end):
        for position, result in enumerate(map(Tensor.of, end.operands)):
            end.operands[position] = iree_ops.export_tensor(result.value, dynamic_sizes(result.shape))
    _retype(function)
    write(function, "iree.abi.stub", ir.UnitAttr.get())


@dataclass(frozen=True)
class AddGeneration(Pass):
    name = "add-generation"

    cache: str = "float16"
    # Whether the kernels reach the whole cache from its start. `step` then names only its first block, so that all its
    # sizes are fixed, and IREE records its launches once instead of for each token.
    by_address: bool = False

    def __post_init__(self) -> None:
        if self.cache not in CACHE_TYPES:
            raise Error(f"A cache cannot be {self.cache!r}. {suggest(self.cache, CACHE_TYPES)}")

    def __call__(self, program: Program) -> None:
        if not (layers := _attentions(program.body)):
            return
        for number, op in enumerate(program.ops()):
            if isinstance(op, ops.Contraction):
                write(op, ORIGINAL, number)
        for name, tokens in ("feed", None), ("step", 1):
            with ir.InsertionPoint(program.module.regions[0].blocks[0]):
                function = program.main.clone().opview
                write(function, "sym_name", name)
                computed = _set_tokens(body := function.regions[0].blocks[0], tokens)
                if tokens is None:
                    _keep_wanted_rows(body, computed)
                _add_caches(body, np.dtype(self.cache), BLOCK if tokens and self.by_address else None)
                _retype(function)
            for op in walk(body):
                if isinstance(op, ops.Gather | onnx_ops.Gather):  # the generator checks its tokens and their number
                    write(op, CHECKED, True)
        shapes = [op.cache_shape(np.dtype(self.cache))[1:] for op in layers]
        program.attach("cache.json", json.dumps({"dtype": self.cache, "block": BLOCK, "shapes": shapes}).encode())
