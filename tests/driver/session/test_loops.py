"""A Loop takes the same memory for any number of steps."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import pyqpipe

# The second state has nothing to do with the condition or the first, so waiting for those would not hold it back.
MODEL = """<ir_version: 10, opset_import: ["" : 20]>
g (float[N] x, float[32768] z, int64 n) => (float[N] y, float[32768] w) {
  y, w = Loop(n, , x, z) <body = b (int64 i, bool c, float[N] h, float[32768] g)
    => (bool d, float[N] k, float[32768] f) {
    d = Identity(c)  one = Constant<value = float {1}>()  k = Add(h, one)  f = Sub(g, one) }>
}"""

CODE = """
import sys, numpy as np
from pyqpipe.session import Session
session, peaks = Session(sys.argv[1], 2), []
for steps in 10, 200:
    outputs = session.run({"x": np.zeros(32768), "z": np.zeros(32768), "n": steps})
    assert (outputs["y"] == steps).all() and (outputs["w"] == -steps).all()
    peaks += [int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(peaks[1] - peaks[0])"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.long
def test_memory_does_not_grow_with_the_steps():
    compiled = pyqpipe.compile(onnx.parser.parse_model(MODEL))
    done = subprocess.run([sys.executable, "-c", CODE, compiled.path], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) < 6_000  # kB
    no_steps = pyqpipe.Session(compiled).run({"x": np.ones(3), "z": np.ones(32768), "n": 0})
    assert no_steps["y"].tolist() == [1, 1, 1]
