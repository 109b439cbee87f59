"""The time and the memory that `pyqpipe build` takes, and the memory of a generator whose context is full.

    PYTHONPATH=tests python benchmarks/language_build.py MODEL OUT.vmfb [more options of build]

The MODEL `random-3b` is Llama 3.2's of 3.2 billion parameters with random weights, which takes 7 GB beside OUT.vmfb.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

from checkpoints import config_of, shapes_of, write_checkpoint
from timing import measure_command, processor

LARGE = config_of(
    "llama",
    **{"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "vocab_size": 128256},
    **{"num_attention_heads": 24, "num_key_value_heads": 8, "mlp_bias": False},
)
GENERATE = """
import sys, pyqpipe
generator = pyqpipe.Generator(sys.argv[1])
print(ascii("".join(generator.generate("The capital of France is", 8))), generator.tokens[-8:])
generator.feed([1] * (generator.context - len(generator.tokens)))
print(f"{generator.context} tokens, in a cache of {generator.cache_bytes / 1e6:.0f} MB")
"""


def large_tensors() -> Iterator[tuple[str, np.ndarray]]:
    """Each is another stretch of one long run of noise."""
    noise = (np.random.default_rng(0).standard_normal(10_000_019, np.float32) / 50).astype(ml_dtypes.bfloat16)
    run = np.resize(noise, (LARGE["vocab_size"] + 1) * LARGE["hidden_size"])
    for start, (name, shape, _) in enumerate(shapes_of(LARGE)):
        yield (
            f"{name}.weight",
            run[start:][: math.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape, run.dtype),
        )


def main(model: str, output: str, *options: str) -> None:
    if model == "random-3b" and not Path(model := str(Path(output).with_name(model))).exists():
        write_checkpoint(Path(model), LARGE, large_tensors(), shards=8)
    seconds, peak = measure_command([sys.executable, "-m", "pyqpipe", "build", model, "-o", output, *options])
    print(f"Built in {seconds:.0f} s and {peak / 1e9:.2f} GB, on {processor()[0]}", flush=True)
    _, peak = measure_command([sys.executable, "-c", GENERATE, output])
    print(f"The generator took {peak / 1e6:.0f} MB, with a file of {Path(output).stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
