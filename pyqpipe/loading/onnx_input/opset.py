"""Upgrades a model to opset 20.

From opset 11 on, few ops changed other than by gaining a type or an option whose default is the old behaviour. Those
few are rewritten here, in place: ONNX's converter rebuilds the graph, and serializes the weights of subgraphs.
"""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from pyqpipe.loading.onnx_input import graphs, structure
from pyqpipe.loading.onnx_input.graphs import attribute
from qpipe_dialect.errors import Error

OPSET = 20
_OLDEST = 11
_IR_VERSION = 9
_FLATTENS = "pyqpipe.flattens"


def upgrade(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if model.opset_imports.get("", OPSET) < _OLDEST:
        _convert_to_oldest(model)
    version = model.opset_imports.get("", OPSET)
    upgrade_nodes(model.graph, version)
    model.opset_imports.clear()
    model.opset_imports[""] = max(version, OPSET)


def upgrade_nodes(graph: ir.Graph, version: int) -> None:
    for node in graphs.all_nodes(graph):
        for changed_in, rewrite in _CHANGES.get(node.op_type, ()):
            if version < changed_in:
                rewrite(node)
        node.version = None


def finish_softmax(node: ir.Node) -> list[ir.Node]:
    """Until opset 13, Softmax and its kin worked on all axes from `axis` on. Upgrading that has to wait for the
    operand's shape. Returns the nodes that now stand for `node`, if it took more than one."""
    if not node.meta.pop(_FLATTENS, False):
        return []
    x, axis = graphs.operand(node, 0), attribute(node, "axis", 1)
    if axis == -1 or (
        x.shape is not None and -len(x.shape) <= axis < len(x.shape) and all(dim == 1 for dim in x.shape[axis:][1:])
    ):
        graphs.set_attributes(node, {"axis": axis})
        return []
    shape = graphs.add_before(node, "shape", "Shape", [x])
    rows = graphs.add_before(node, "flatten", "Flatten", [x], axis=axis)
    result = graphs.add_before(node, "rows", node.op_type, rows.outputs, axis=-1)
    graphs.become(node, "Reshape", [*result.outputs, *shape.outputs])
    result.name, node.name = node.name, f"{node.name}/reshape"
    return [shape, rows, result, node]


def _convert_to_oldest(model: ir.Model) -> None:
    """Run ONNX's converter on the graph, with the weights standing in as inputs."""
    graph, version = model.graph, model.opset_imports[""]
    for node in graphs.all_nodes(graph):
        if node.op_type == "Scan" and version < 9:  # The converter would drop its batch axis without a word.
            raise Error(f"{graphs.describe(node)} cannot be upgraded. Export the model at opset {_OLDEST} or later.")
    count = len(graph.inputs)
    large = [
        value for value in graph.initializers.values() if value.const_value and value.const_value.size > graphs.SMALL
    ]
    weights = {value.name: value.const_value for value in large}
    for value in large:
        graph.inputs.append(graph.initializers.pop(str(value.name)))
    names = {}
    for node in graphs.all_nodes(graph):
        names[node.outputs[0].name] = node.name
        for value in node.outputs:
            value.shape = None  # The converter would trust a stale one.
    try:
        converted = onnx.version_converter.convert_version(ir.serde.serialize_model(model), _OLDEST)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        reason = str(error).strip().rpartition("failed: ")[2].partition("\n")[0][:160]
        raise Error(f"opset {version} cannot be upgraded ({reason}). Export it at opset {_OLDEST} or later.") from error
    model.graph = graph = ir.serde.deserialize_graph(converted.graph)
    model.opset_imports[""] = _OLDEST
    while len(graph.inputs) > count:
        value = graph.inputs.pop()
        value.const_value = weights.get(value.name, value.const_value)
        graph.register_initializer(value)
    for node in graphs.all_nodes(graph):
        node.name = names.get(node.outputs[0].name, node.name)
    structure.make_names_unique(graph)
    structure.lift_constants(graph)
    for node in graphs.all_nodes(graph):
        if node.op_type == "Resize":
            _keep_old_sampling(node)


def _keep_old_sampling(node: ir.Node) -> None:
    """The converter leaves Resize with the defaults of opset 11, which sample at other points."""
    scales = graphs.constant(graphs.optional_input(node, 2))
    shrinks = scales is not None and bool((scales < 1).any())
    if shrinks and scales is not None and (scales > 1).any() and attribute(node, "mode", "nearest") == "nearest":
        raise Error(f"{graphs.describe(node)} both shrinks and enlarges. Export the model at opset {_OLDEST} or later.")
    rounding = "ceil" if shrinks else "floor"
    graphs.set_attributes(node, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding})


def _to_input(name: str) -> Callable[[ir.Node], None]:
    def rewrite(node: ir.Node) -> None:
        if name in node.attributes:
            graphs.set_input(node, 1, graphs.add_ints(node, name, node.attributes.pop(name).value))

    return rewrite


def _count_parts(node: ir.Node) -> None:
    if graphs.optional_input(node, 1) is None:
        graphs.set_attributes(node, {"num_outputs": len(node.outputs)})


def mark_flattening(node: ir.Node) -> None:
    node.meta[_FLATTENS] = True


def _drop_ratio(node: ir.Node) -> None:
    node.attributes.pop("ratio", None)  # Without a training_mode input, it has no effect.


def _refuse_training(node: ir.Node) -> None:
    if len(node.outputs) > 1:
        raise Error(f"{graphs.describe(node)} is in training mode. Export the model in evaluation mode.")


def _move_dft_axis(node: ir.Node) -> None:
    graphs.set_input(node, 2, graphs.add_ints(node, "axis", attribute(node, "axis", 1)))
    node.attributes.pop("axis", None)


def _rename_grid_mode(node: ir.Node) -> None:
    graphs.set_attributes(node, {"mode": attribute(node, "mode", "bilinear").removeprefix("bi")})


def _keep_roi_corners(node: ir.Node) -> None:
    graphs.set_attributes(node, {"coordinate_transformation_mode": "output_half_pixel"})


def _upgrade_resize(node: ir.Node) -> None:
    for index in (1, 2):  # An empty tensor stood for an omitted input.
        if (array := graphs.constant(graphs.optional_input(node, index))) is not None and array.size == 0:
            node.replace_input_with(index, None)
    if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        if attribute(node, "mode", "nearest") != "nearest" or attribute(node, "nearest_mode") != "floor":
            raise Error(
                f"{graphs.describe(node)} samples in a way that ONNX dropped. Export the model at opset 13 or later."
            )
        # The old points lie half a pixel further on, so their floor is the new points' rounding.
        graphs.set_attributes(
            node, {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_ceil"}
        )


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# For each op, the opsets that changed it, and how to keep its meaning across each.
_CHANGES: dict[str, list[tuple[int, Callable[[ir.Node], None]]]] = {
    "BatchNormalization": [(14, _refuse_training)],
    "DFT": [(20, _move_dft_axis)],
    "Dropout": [(12, _drop_ratio)],
    "GridSample": [(20, _rename_grid_mode)],
    "Resize": [(13, _upgrade_resize)],
    "RoiAlign": [(16, _keep_roi_corners)],
    "Split": [(13, _to_input("split")), (18, _count_parts)],
    **{op_type: [(13, mark_flattening)] for op_type in ("Softmax", "LogSoftmax", "Hardmax")},
    **{op_type: [(13, _to_input("axes"))] for op_type in ("Squeeze", "Unsqueeze", "ReduceSum")},
    **{f"Reduce{kind}": [(18, _to_input("axes"))] for kind in _REDUCTIONS},
}
