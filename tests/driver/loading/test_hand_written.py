"""IR without a header, which `opt` reads and prints."""

import numpy as np
import pytest

import pyqpipe
from command_line import command


def function(name="main", weight="value = [1.0, -2.5]", element="f32"):
    row = f"!torch.vtensor<[2],{element}>"
    return f"""
    func.func @{name}(%x: {row} loc("x")) -> {row} {{
      %w = "qpipe.weight"() {{key = "w", {weight}}} : () -> {row}
      %y = torch.operator "onnx.Mul"(%x, %w) {{qpipe.names = ["y"]}} : ({row}, {row}) -> {row}
      return %y : {row}
    }}"""


def opt(folder, text, *options):
    (path := folder / "in.mlir").write_text(text)
    return command("opt", path, *options)


def test_what_opt_prints_it_reads_again(tmp_path):
    first = opt(tmp_path, function("floats") + function("packed", "bits = 3, value = [-4, 3]", "si8"))
    assert "dense<[1.000000e+00, -2.500000e+00]>" in first.out and "dense<[-4, 3]>" in first.out
    assert opt(tmp_path, first.out) == first


def test_one_function_is_saved_as_a_model_that_runs(tmp_path):
    assert opt(tmp_path, function("scaled"), "-o", tmp_path / "out.mlir").code == 0
    session = pyqpipe.Session(pyqpipe.compile(tmp_path / "out.mlir"))
    assert session.run({"x": np.array([3, 2], np.float32)})["y"].tolist() == [3, -5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (function(weight="values = 1.0"), "@main: the weight 'w' has no values"),
        (function(weight="value = [1, 2, 3]"), "broadcast to [2]"),
        (function(weight='value = "one"'), "must be numbers"),
        (function(weight="value = 1.5", element="si8"), "does not fit"),
        (function(weight="value = 200", element="si8"), "does not fit"),
        (function(weight="value = 1.0e6", element="f16"), "does not fit"),
        (function(weight="bits = 3, value = 4", element="si8"), "does not fit"),
        (function() + function("second"), "-o saves one model"),
        (function()[:-1], "is not valid IR"),
        ("func.func @f(%x: f32) -> f32 { return %x : f32 }", "not a tensor"),
        ("func.func private @f()", "must hold functions"),
        ("", "must hold functions"),
    ],
    ids=lambda text: text[:30] if "func" not in text else "",
)
def test_bad_ir_is_explained(tmp_path, text, message):
    result = opt(tmp_path, text, "-o", tmp_path / "out.mlir")
    assert result.code == 2 and message in result.err
    assert not (tmp_path / "out.mlir").exists()
