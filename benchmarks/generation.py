"""Generates text with DistilGPT-2, greedily, and compares tokens a second with ONNX Runtime's float32, on one thread.

    python benchmarks/generation.py --models DIR [--recipe w4]

export_models.py makes the model, `distilgpt2-past`. Compare times only within one run.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import peers
import pyqpipe
from pyqpipe.session.compiled import Compiled
from pyqpipe.session.signature import Signature
from timing import interleaved_medians, processor

# From the inputs by name to the logits, and then each layer's keys and values.
Step = Callable[[peers.Inputs], Sequence[np.ndarray]]


def generate(step: Step, signature: Signature, prompt: list[int], count: int) -> list[int]:
    ids, *caches = signature.inputs
    past: Sequence[np.ndarray] = [
        np.zeros([size if isinstance(size, int) else 0 for size in spec.shape], spec.dtype) for spec in caches
    ]
    tokens: list[int] = []
    while len(tokens) < count:
        inputs = {spec.name: array for spec, array in zip(caches, past, strict=True)}
        logits, *past = step(inputs | {ids.name: np.array([tokens[-1:] or prompt], ids.dtype)})
        tokens.append(int(logits.argmax()))
    return tokens


def benchmark(options: argparse.Namespace) -> None:
    model = options.models / "distilgpt2-past.onnx"
    vmfb = options.work / f"{model.stem}.{Path(options.recipe).stem}.vmfb"
    if not model.is_file():
        raise pyqpipe.Error(f"{model} does not exist. Make it with benchmarks/export_models.py.")
    if not options.skip_build:
        pyqpipe.compile(pyqpipe.compress(model, options.recipe), target="cpu").save(vmfb)
    compiled = Compiled(vmfb)
    settings = peers.ort.SessionOptions()
    settings.intra_op_num_threads = 1
    ours, theirs = pyqpipe.Session(compiled, threads=1), peers.ort.InferenceSession(model, settings)
    steps: dict[str, Step] = {
        f"pyqpipe {options.recipe}": lambda inputs: list(ours.run(inputs).values()),
        peers.FLOAT: partial(theirs.run, None),
    }
    tokenizer = Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1 on
    prompt = list(tokenizer.encode(options.prompt).ids)
    calls = {name: partial(generate, step, compiled.signature, prompt, options.tokens) for name, step in steps.items()}
    times = interleaved_medians(calls, options.rounds, burst=1)
    print(f"{options.tokens} tokens after a prompt of {len(prompt)}, whose time counts, on {processor()[0]}")
    for name, seconds in times.items():
        print(f"\n{name}: {options.tokens / seconds:.1f} tokens a second ({times[peers.FLOAT] / seconds:.2f} times)")
        print(repr(tokenizer.decode(prompt + calls[name]())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, required=True, metavar="DIR", help="holds distilgpt2-past.onnx")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="keeps what is made")
    parser.add_argument("--recipe", default="w4", help="a preset or a file that needs no calibration (default: w4)")
    parser.add_argument("--prompt", default="The best way to make a neural network run faster is")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate (default: 64)")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contestant gets (default: 5)")
    parser.add_argument("--skip-build", action="store_true", help="measure the .vmfb in the work folder")
    options = parser.parse_args()
    if min(options.rounds, options.tokens, len(options.prompt)) < 1:
        parser.error("give a prompt, and at least 1 for --rounds and --tokens")
    try:
        options.work.mkdir(parents=True, exist_ok=True)
        benchmark(options)
    except (pyqpipe.Error, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
