"""Finds the first node of an ONNX graph whose result we compute otherwise than ONNX Runtime.

ONNX Runtime runs each node on our own values of its operands. So no error is handed on, and an op that jumps, such as
ArgMax, or a model that magnifies rounding errors, cannot make a right node look wrong.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from pyqpipe.simulation.metrics import MAX_SNR, Closeness
from pyqpipe.simulation.onnx_runtime import Reference
from qpipe_dialect.errors import Error

Arrays = Mapping[str, np.ndarray]

_FINE, _COARSE = 60.0, 30.0  # dB for one node: in float32, and in a model that has half precision or codes
_SENSITIVE = 20.0  # dB below what ONNX Runtime keeps of its own result when the operands move in their last bits
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_QUANTIZED = ("Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "QEmbed", "Integer", "NBits")
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class Culprit(NamedTuple):
    node: str
    description: str


def output_snr(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Integers are equal or wrong. Where ONNX Runtime has no number, as after an overflow, nothing is compared."""
    if ours.shape != theirs.shape:
        return -MAX_SNR
    if theirs.dtype.kind != "f":
        return MAX_SNR if np.array_equal(ours, theirs) else 0.0
    # Masks stand for infinity, and must not hide the errors of the values beside them.
    counted = np.isfinite(theirs) & ~((ours == theirs) & (np.abs(theirs) > np.finfo(theirs.dtype).max ** 0.75))
    (closeness := Closeness()).add(ours[counted], theirs[counted])
    return closeness.snr


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _label(node: onnx.NodeProto) -> str:
    return f"node {node.name!r} ({node.op_type})" if node.name else f"the {node.op_type} that makes {node.output[0]!r}"


def _nudged(array: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whole numbers, and short lists such as a Resize's scales, stay: they may decide a shape."""
    if array.dtype.kind != "f" or (array.ndim < 2 and array.size <= 8):
        return array
    with np.errstate(all="ignore"):
        moved = array * (1 + 2 * np.finfo(array.dtype).eps * random.choice(np.array([-1, 1], np.int8), array.shape))
        return np.where(array == np.rint(array), array, moved).astype(array.dtype)


class Original:
    """The user's model. It serves one call of `first_difference`, which cuts it up."""

    def __init__(self, source: Path | onnx.ModelProto) -> None:
        self._folder = source.parent if isinstance(source, Path) else None
        self._model = onnx.ModelProto()
        self._model.ParseFromString(source.read_bytes() if isinstance(source, Path) else source.SerializeToString())
        graphs = list(_graphs(self._model.graph))
        self._nodes = [node for graph in graphs for node in graph.node]
        self._nodes += [node for function in self._model.functions for node in function.node]
        self._is_quantized = any(word in node.op_type for node in self._nodes for word in _QUANTIZED)
        types = [value.type.tensor_type.elem_type for value in self._model.graph.input]
        types += [tensor.data_type for graph in graphs for tensor in graph.initializer]
        types += [each.i for node in self._nodes for each in node.attribute if each.name == "to"]
        self.is_coarse = self._is_quantized or any(each in _HALVES for each in types)

    def random_node(self) -> str | None:
        drawing = (
            node
            for node in self._nodes
            if node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and any(node.input[2:]))
        )
        return next(map(_label, drawing), None)

    def shared_tensors(self, ours: Iterable[str]) -> list[str]:
        """The results that we compute under the same names, in order. A node whose result was fused away is judged
        together with the next one that has such a result."""
        known, graph = set(ours), self._model.graph
        varying = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
        for node in graph.node:
            if varying.intersection(node.input) or any(each.HasField("g") for each in node.attribute):
                varying.update(node.output)
        made = (name for node in graph.node for name in node.output if name in known and name in varying)
        return list(dict.fromkeys([*made, *(value.name for value in graph.output)]))

    def _returning(self, names: list[str]) -> Reference:
        """The nodes after the last of these are dropped for good."""
        graph, wanted = self._model.graph, set(names)
        last = max(index for index, node in enumerate(graph.node) if wanted.intersection(node.output))
        del graph.output[:], graph.value_info[:], graph.node[last + 1 :]
        graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        return Reference(self._model, optimized=False, folder=self._folder)

    def _cut(self, tensors: Arrays) -> dict[str, str]:
        """Makes each tensor an input. Returns the names of the outputs that hold what its node computes."""
        graph, results = self._model.graph, {}
        for node in graph.node:
            for index, name in enumerate(node.output):
                if name in tensors:
                    node.output[index] = results[name] = f"{name} from ONNX Runtime"
                    kind = helper.np_dtype_to_tensor_dtype(tensors[name].dtype)
                    graph.input.append(helper.make_tensor_value_info(name, kind, [None] * tensors[name].ndim))
        return results

    def _fault(self, ours: np.ndarray, theirs: np.ndarray, nudged: np.ndarray, after_nan: bool) -> str | None:
        if ours.shape != theirs.shape:
            fault = f"has the shape {list(ours.shape)}, and not {list(theirs.shape)},"
            return fault if nudged.shape == theirs.shape else None
        if theirs.dtype.kind != "f":
            is_codes = self._is_quantized and theirs.dtype.kind in "iu" and theirs.dtype.itemsize <= 2
            wrong = np.abs(ours.astype(np.int32) - theirs) > 1 if is_codes else ours != theirs
            unsure = 10 * np.count_nonzero(nudged != theirs) if nudged.shape == theirs.shape else wrong.size
            return f"differs in {wrong.sum()} of {wrong.size} values" if wrong.sum() > unsure else None
        if after_nan:  # ONNX does not say which ops hand a NaN on
            ours = np.where(np.isfinite(ours), ours, theirs)
        with np.errstate(all="ignore"):
            # Formulas for functions such as Sigmoid differ by this much even where the result is next to 0.
            if (np.abs(ours - theirs) <= 4 * np.finfo(theirs.dtype).eps)[np.isfinite(theirs)].all():
                return None
        least = min(_COARSE if self.is_coarse else _FINE, output_snr(nudged, theirs) - _SENSITIVE)
        if (snr := output_snr(ours, theirs)) >= least:
            return None
        return f"has {snr:.1f} dB" if snr > -MAX_SNR or np.isfinite(ours).all() else "is not finite"

    def first_difference(self, inputs: Arrays, tensors: Arrays) -> Culprit | None:
        """`tensors` has our values of the `shared_tensors`."""
        makers = {name: (node.name, _label(node)) for node in self._model.graph.node for name in node.output}
        whole = self._returning([name for name in makers if name in tensors]).run(inputs)
        # Loading gives some tensors another type. And past a result of another shape, the nodes might not run on ours.
        names = [name for name, array in whole.items() if array.dtype == tensors[name].dtype]
        misfit = next((n for n, name in enumerate(names) if whole[name].shape != tensors[name].shape), len(names))
        results = self._cut({name: tensors[name] for name in names})
        feeds = {**inputs, **{name: np.require(tensors[name], requirements="C") for name in names}}
        reference = self._returning(list(results.values())[: misfit + 1])
        theirs = nudged = reference.run(feeds)
        with contextlib.suppress(Error):
            random = np.random.default_rng(0)
            nudged = reference.run({name: _nudged(array, random) for name, array in feeds.items()})
        after_nan = False
        for name, result in list(results.items())[: misfit + 1]:
            if fault := self._fault(tensors[name], theirs[result], nudged[result], after_nan):
                return Culprit(makers[name][0] or name, f"{makers[name][1]}, whose result {fault} on equal operands")
            after_nan = after_nan or (theirs[result].dtype.kind == "f" and bool(np.isnan(theirs[result]).any()))
        return None
