"""Language models that go on from a cache, on every lowering, against NumPy on the whole text."""

import dataclasses
import itertools
import os

import numpy as np
import pytest

import pyqpipe
from checkpoints import CONFIGS, config_of, logits_of, write_checkpoint
from devices import need
from pyqpipe.compiler import building, ptx
from pyqpipe.compiler.targets import find_target
from qpipe_passes import pipeline
from qpipe_passes.lower.cpu.isa import ISAS
from qpipe_passes.lower.generation import AddGeneration

IDS = np.random.default_rng(0).integers(0, 256, 300)
TARGETS = (*ISAS, "cpu:portable", "cpu:x86-64-v2+x86-64-v3", "cpu:x86-64-v3+avx512-vnni", "vulkan", "vulkan:generic")
CACHES = itertools.cycle(("float32", "float16", "int8", "float16"))
CASES = [(kind, target, next(CACHES)) for kind in CONFIGS for target in TARGETS]

pytestmark = pytest.mark.skipif(not os.environ.get("PYQPIPE_FULL_MATRIX"), reason="make test-matrix runs these")


def compiled_for(model, target, cache):
    if target not in ISAS:
        need(target)
        return pyqpipe.compile(model, target, cache=cache)
    fused, steps = pipeline.run(model.program, "fuse"), [AddGeneration(cache, by_address=True)]
    return building.build(fused, dataclasses.replace(find_target("cpu"), isa=target), plain=True, steps=steps)


@pytest.mark.parametrize(("kind", "target", "cache"), CASES)
def test_any_cutting_of_a_text_gives_its_logits(kind, target, cache, tmp_path):
    tensors = write_checkpoint(tmp_path, config := config_of(kind, vocab_size=6000))
    compiled = compiled_for(pyqpipe.load(tmp_path), target, cache)
    assert "+" in target or compiled.size < 4 * sum(array.size for array in tensors.values()) + 1e6  # one copy
    exact, rounded = (logits_of(config, tensors, IDS, each) for each in ("float64", cache))
    whole = pyqpipe.Session(compiled).run({"input_ids": IDS[None]})["logits"][0]
    np.testing.assert_allclose(whole, exact, atol=3e-4)

    generator = pyqpipe.Generator(compiled, threads=2, context=len(IDS))
    generator.feed(IDS[::-1])  # what it leaves in the cache must not be read
    generator.reset()
    parts = np.split(IDS, [1, 2, 125, 127, 128, 129, 130, 290, 291, 299])
    errors = abs(np.concatenate([generator.feed(part, all_logits=True) for part in parts]) - rounded)
    # A key that rounds the other way moves a few logits, and by far less than all the rounding does.
    cost = abs(rounded - exact)
    assert errors.mean() < 2e-5 + cost.mean() / 5
    assert errors.max() < 3e-4 + cost.max() / 2


def test_cuda_gets_one_copy_of_the_weights(tmp_path):
    need("cuda:sm_80")
    tensors = write_checkpoint(tmp_path, config_of("gpt2", n_layer=1, vocab_size=60000))
    compiled = pyqpipe.compile(pyqpipe.compress(tmp_path, "w8"), "cuda:sm_80")
    assert ptx.assemble(compiled)
    assert compiled.size < 1.5 * sum(array.size for array in tensors.values())
