import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import InferenceSession


@pytest.mark.long
def test_the_saved_network_reads_held_out_digits(tmp_path):
    script = Path(__file__).parents[3] / "samples/digits.py"
    printed = subprocess.run([sys.executable, script, tmp_path], check=True, capture_output=True, text=True).stdout
    onnx.checker.check_model(tmp_path / "digits.onnx", full_check=True)
    session, test = InferenceSession(tmp_path / "digits.onnx"), np.load(tmp_path / "test.npz")
    answers = [session.run(None, {"image": image[None]})[0].argmax() for image in test["image"]]
    accuracy = np.mean(answers == test["labels"])
    assert accuracy >= 0.97
    assert f"{accuracy:.1%}" in printed
    calibration = np.load(tmp_path / "calibration.npz")["image"]
    assert calibration.shape == (100, 1, 8, 8)
    assert not {image.tobytes() for image in calibration} & {image.tobytes() for image in test["image"]}
