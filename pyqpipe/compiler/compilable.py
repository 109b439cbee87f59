"""Finds all the ops that IREE cannot compile, in a moment, before the work that would fail on the first of them."""

import re
import signal
import subprocess
from collections import defaultdict
from typing import Any

from iree.compiler.tools.binaries import find_tool
from torch_mlir import ir
from torch_mlir.dialects import func

from pyqpipe.loading.onnx_input.checks import list_ops
from pyqpipe.model import header
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_passes import pipeline
from qpipe_passes.graph import kind, node_name, onnx_attributes, producer, rebuild
from qpipe_passes.program import Program

# These compile in every form that has been seen, so most models need no trial. Loop has a lowering of our own.
_TRUSTED = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Cos", "Div", "Equal"),
    *("Erf", "Exp", "Expand", "Flatten", "Floor", "Gather", "Gelu", "Gemm", "GlobalAveragePool", "Greater"),
    *("GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "If", "IsNaN", "LayerNormalization", "LeakyRelu"),
    *("Less", "LessOrEqual", "Log", "Loop", "MatMul", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Range"),
    *("Reciprocal", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Reshape", "Round", "Shape"),
    *("Sigmoid", "Sin", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze"),
    "Where",
}
_PIPELINE = "builtin.module(torch-onnx-to-torch-backend-pipeline,torch-to-iree)"
_SECONDS = 30  # a trial takes a hundredth of that
_passed: set[str] = set()


def _needs_trial(op: Any) -> bool:
    if op.operation.name != "torch.operator" or kind(op) in _TRUSTED or len(op.regions):
        return False
    plain_window = (
        kind(op) in ("Conv", "MaxPool") and len(op.results) == 1 and "torch.onnx.auto_pad" not in op.attributes
    )
    return not plain_window


def _alone(op: Any, opset: ir.Attribute) -> str:
    """A function that holds only this op and the small constants that it reads."""
    module = ir.Module.create()
    literal = [kind(producer(value)) in ("Constant", "torch.constant.none") for value in op.operands]
    results = [result.type for result in op.results]
    inputs = [value.type for value, fixed in zip(op.operands, literal, strict=True) if not fixed]
    with ir.InsertionPoint(module.body):
        function = func.FuncOp("trial", (inputs, [each for each in results if str(each) != "!torch.none"]))
    function.attributes[header.OPSET] = opset
    with ir.InsertionPoint(function.add_entry_block()):
        arguments = iter(function.arguments)
        operands = [
            rebuild(producer(value), [], [value.type]).result if fixed else next(arguments)
            for value, fixed in zip(op.operands, literal, strict=True)
        ]
        func.ReturnOp([each for each in rebuild(op, operands, results).results if str(each.type) != "!torch.none"])
    text: str = module.operation.get_asm(print_generic_op_form=True)
    return text


def _refused(trials: list[str]) -> list[str]:
    text = "\n// -----\n".join(trial.replace('"trial"', f'"trial_{n}"', 1) for n, trial in enumerate(trials))
    command = [find_tool("iree-opt"), "--split-input-file", f"--pass-pipeline={_PIPELINE}"]
    pipes: dict[str, Any] = {
        "input": text,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "encoding": "utf-8",
    }
    try:
        done = subprocess.run(command, timeout=_SECONDS + len(trials) / 4, **pipes)
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, -signal.SIGALRM, "")
    except OSError as error:
        raise Error(f"Cannot run iree-opt: {error}. Reinstall the package iree-base-compiler.") from None
    if done.returncode < 0 and len(trials) > 1:  # One of them crashes it, or never ends.
        return _refused(trials[: len(trials) // 2]) + _refused(trials[len(trials) // 2 :])
    parts = (part for part in done.stdout.split("// -----") if not re.search(r"\btorch\.\w+", part))
    passed = {int(number) for part in parts for number in re.findall(r"@trial_(\d+)", part)}
    return [trial for number, trial in enumerate(trials) if number not in passed]


def _form(op: Any) -> str:
    """What decides whether an op compiles: all but its fixed sizes and the values of its constants."""
    types = re.sub(r"(?<=[\[,])\d+", "n", " ".join(str(value.type) for value in (*op.operands, *op.results)))
    literals = [kind(producer(value)) == "Constant" for value in op.operands]
    return f"{kind(op)} {types} {literals} {onnx_attributes(op)}"


@ir_context()
def check_compilable(program: Program, *, fused: bool = False) -> None:
    if not fused and any(map(_needs_trial, program.all_ops())):
        program = pipeline.run(program, "fuse")  # It takes some ops off IREE's hands.
    forms: dict[str, list[Any]] = defaultdict(list)
    for op in filter(_needs_trial, program.all_ops()):
        forms[_form(op)].append(op)
    opset = program.main.attributes[header.OPSET]
    trials = {_alone(ops[0], opset): form for form, ops in forms.items() if form not in _passed}
    refused = [trials[trial] for trial in _refused(list(trials))] if trials else []
    _passed.update(forms.keys() - refused)
    names: dict[str, list[str]] = defaultdict(list)
    for op in (op for form in refused for op in forms[form]):
        names[kind(op)].append(node_name(op))
    if names:
        raise Error(
            f"IREE cannot compile these ops, at least in the form that they have here: {list_ops(names)}. "
            "Replace them in the model, or export it without them. `compress` can still save it as ONNX."
        )
