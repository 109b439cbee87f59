"""IREE's own ops. The bindings do not register them, so they are built in generic form."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import builtin, func

from qpipe_dialect.attributes import to_attribute
from qpipe_passes.lower.control import branch
from qpipe_passes.lower.expr import INDEX, Expr, Index, constant, index, mlir_type

PARAMETER_SCOPE = "model"


def create(
    name: str, operands: Sequence[ir.Value] = (), results: Sequence[ir.Type] = (), regions: int = 0, **attributes: Any
) -> Any:
    named = {key: to_attribute(value) for key, value in attributes.items()}
    return ir.Operation.create(name, list(results), list(operands), named, regions=regions)


def _symbol(name: str) -> ir.Attribute:
    return ir.FlatSymbolRefAttr.get(name)


def _segments(*groups: Sequence[Any]) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get([len(group) for group in groups])


def define_counter(name: str) -> None:
    """An int32 that starts at 0, and that calls may change."""
    kind = mlir_type(np.int32)
    start = {"initial_value": ir.IntegerAttr.get(kind, 0), "is_mutable": None}
    create("util.global", [], [], 0, sym_name=name, sym_visibility="private", type=ir.TypeAttr.get(kind), **start)


def define_global(name: str, kind: ir.Type, *, parameter: bool = False) -> None:
    """A `parameter` is read from the weight store's entry of the same name."""
    value = f'#flow.parameter.named<"{PARAMETER_SCOPE}"::"{name}"> : {kind}'
    initial: dict[str, Any] = {"initial_value": ir.Attribute.parse(value)} if parameter else {}
    create("util.global", sym_name=name, sym_visibility="private", type=ir.TypeAttr.get(kind), **initial)


def load_global(name: str, kind: ir.Type) -> ir.Value:
    return create("util.global.load", [], [kind], 0, **{"global": _symbol(name)}).result


def store_global(name: str, value: ir.Value) -> None:
    create("util.global.store", [value], [], 0, **{"global": _symbol(name)})


def barrier(value: ir.Value) -> ir.Value:
    """Hides a constant, which IREE would otherwise decode ahead of time. The host waits for a computed tensor."""
    return create("util.optimization_barrier", [value], [value.type]).result


@contextmanager
def initializer() -> Iterator[None]:
    """Code that runs when the module is loaded."""
    op = create("util.initializer", regions=1, function_type=ir.TypeAttr.get(ir.FunctionType.get([], [])))
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        create("util.return")


def query_device(category: str, key: str, dtype: type, default: int) -> Expr:
    device = create("hal.devices.get", [index(0).value], [ir.Type.parse("!hal.device")]).result
    kind = mlir_type(dtype)
    fallback = ir.IntegerAttr.get(kind, default)
    query = create(
        "hal.device.query", [device], [mlir_type(bool), kind], category=category, key=key, default_value=fallback
    )
    return Expr(query.results[1], np.dtype(dtype))


def check(holds: Expr, message: str) -> None:
    """Fails the call, or the load, with `message` unless the condition holds."""
    failed_precondition = constant(9, np.int32).value  # IREE rejects a computed status that it comes to fold to 0
    branch(holds, lambda: None, lambda: create("util.status.check_ok", [failed_precondition], message=message))


def reshape(value: ir.Value, sizes: Sequence[Expr], kind: ir.Type, new_sizes: Sequence[Expr]) -> ir.Value:
    """The sizes are those of the dynamic dimensions."""
    operands = [value, *(size.value for size in (*sizes, *new_sizes))]
    return create(
        "flow.tensor.reshape", operands, [kind], operandSegmentSizes=_segments([value], sizes, new_sizes)
    ).result


def import_tensor(view: ir.Value, kind: ir.RankedTensorType, consume: bool) -> ir.Value:
    """The start of a caller's buffer. Kernels may write in place to one that is consumed."""
    axes = (ir.IntegerAttr.get(mlir_type(INDEX), axis) for axis in range(kind.rank) if kind.is_dynamic_dim(axis))
    sizes = [create("hal.buffer_view.dim", [view], [mlir_type(INDEX)], index=axis).result for axis in axes]
    buffer = create("hal.buffer_view.buffer", [view], [ir.Type.parse("!hal.buffer")]).result
    named: dict[str, Any] = {"target_encoding": ir.TypeAttr.get(kind), **({"consume": None} if consume else {})}
    segments = _segments([buffer], sizes, [], [])
    return create("hal.tensor.import", [buffer, *sizes], [kind], operandSegmentSizes=segments, **named).result


def export_tensor(value: ir.Value, sizes: Sequence[Expr]) -> ir.Value:
    operands, view = [value, *(size.value for size in sizes)], ir.Type.parse("!hal.buffer_view")
    return create("hal.tensor.export", operands, [view], source_encoding=ir.TypeAttr.get(value.type)).result


def define_executable(
    name: str,
    bindings: int,
    numbers: int,
    body: Callable[[list[ir.Value], list[Expr]], None],
    *,
    final: bool = True,
    grid: Callable[[Expr], Sequence[Index]] = lambda count: (count, 1, 1),
) -> None:
    """A kernel that takes `numbers` indices, then its bindings. The dispatch says how many workgroups its `grid` has.

    A `final` one skips IREE's code generation. Any other may be for any target, and has one thread in a workgroup.
    """
    executable = create("stream.executable", regions=1, sym_name=name, sym_visibility="private")
    with ir.InsertionPoint(executable.regions[0].blocks.append()):
        export = create("stream.executable.export", regions=1, sym_name=name, function_ref=_symbol(name))
        counts = export.regions[0].blocks.append(mlir_type(INDEX))
        with ir.InsertionPoint(counts):
            create("stream.return", [index(count).value for count in grid(Expr(counts.arguments[0], INDEX))])
        with ir.InsertionPoint(builtin.ModuleOp().body):
            kinds = [mlir_type(INDEX)] * numbers + [ir.Type.parse("!stream.binding")] * bindings
            function = func.FuncOp(name, (kinds, []))
            if final:
                function.attributes["translation_info"] = ir.Attribute.parse(
                    "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
                )
            with ir.InsertionPoint(function.add_entry_block()):
                arguments = list(function.arguments)
                body(arguments[numbers:], [Expr(number, INDEX) for number in arguments[:numbers]])
                func.ReturnOp([])
        create("stream.executable.end")


def function_of(executable: ir.Operation) -> ir.Operation:
    return executable.regions[0].blocks[0].operations[1].regions[0].blocks[0].operations[0].operation


def bytes_of(binding: ir.Value, size: Expr) -> ir.Value:
    kind = ir.MemRefType.get([ir.ShapedType.get_dynamic_size()], mlir_type(np.int8))
    return create("stream.binding.subspan", [binding, index(0).value, size.value], [kind]).result


def elements_of(binding: ir.Value, size: Expr, element: ir.Type) -> ir.Value:
    """Without the free offset in the type, GPUs drop the binding's own. With it, Vulkan fails on one known to be 0."""
    kind = ir.Type.parse(f"memref<?x{element}, strided<[1], offset: ?>>")
    hidden_zero = workgroup("id") // workgroup("count") * 64
    return create("stream.binding.subspan", [binding, hidden_zero.value, size.value], [kind]).result


def workgroup(what: str, axis: int = 0) -> Expr:
    """The workgroup's "id", or their "count"."""
    dimension = ir.IntegerAttr.get(mlir_type(INDEX), axis)
    return Expr(create(f"stream.dispatch.workgroup.{what}", [], [mlir_type(INDEX)], dimension=dimension).result, INDEX)


def dispatch(
    name: str,
    workgroups: Expr,
    arguments: Sequence[ir.Value],
    argument_sizes: Sequence[Expr],
    results: Sequence[ir.Type],
    result_sizes: Sequence[Expr],
    *,
    in_place: int = 0,
) -> list[ir.Value]:
    """The first `in_place` results are so many of the last arguments, updated."""
    tied = [*range(len(arguments) - in_place, len(arguments)), *[-1] * (len(results) - in_place)]
    op = create(
        "flow.dispatch",
        [workgroups.value, *arguments, *(size.value for size in (*argument_sizes, *result_sizes))],
        results,
        entry_points=[ir.SymbolRefAttr.get([name, name])],
        operandSegmentSizes=_segments([workgroups], arguments, argument_sizes, result_sizes),
        tied_operands=[ir.IntegerAttr.get(mlir_type(INDEX), number) for number in tied],
    )
    return list(op.results)
