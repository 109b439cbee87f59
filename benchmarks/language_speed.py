"""Tokens a second, in turns with llama.cpp and with the machine's limits.

    python benchmarks/language_speed.py chat.vmfb Q4_0.gguf [more files of either kind]

It needs a llama-cpp-python that was built with CMAKE_ARGS=-DGGML_NATIVE=ON. Each GGUF file gets the better of flash
attention on and off. The limits are those of the first file: its int8 multiplies for a prompt, and for one token the
time to read as many bytes as the file and the cache have.
"""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import pyqpipe
from limit import multiplies_per_second
from pyqpipe.model.summary import multiplies
from pyqpipe.support.tables import aligned
from qpipe_dialect.context import ir_context
from qpipe_passes.patterns import find_contractions
from timing import interleaved_medians, processor

PROMPT, STARTS, CONTEXT = 512, (32, 2000), 2304
ROUNDS, BURST = 10, 8  # so a text grows by 90 tokens while it is timed
TOKENS = np.random.default_rng(0).integers(0, 256, CONTEXT).tolist()
LIMIT = "the limit"

Engine = tuple[Callable[[], object], Callable[[list[int]], object]]  # one empties the cache, and one appends tokens


def engines(path: Path, threads: int) -> list[Engine]:
    if path.suffix == ".vmfb":
        generator = pyqpipe.Generator(path, threads, CONTEXT)
        return [(generator.reset, generator.feed)]
    from llama_cpp import Llama

    options = {"n_ctx": CONTEXT, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    models = [Llama(str(path), flash_attn=flash, **options) for flash in (False, True)]
    return [(model.reset, model.eval) for model in models]


def restart(engine: Engine, count: int) -> None:
    engine[0]()
    engine[1](TOKENS[:count])


def best_rates(seconds: dict[str, float], tokens: int) -> dict[str, float]:
    """A name is a file's, a space, and the number of its engine."""
    return {name.rpartition(" ")[0]: tokens / seconds[name] for name in sorted(seconds, key=seconds.get, reverse=True)}


def measure(paths: Sequence[Path], threads: int, prompt_limit: float, token_bytes: int) -> list[dict[str, float]]:
    named = {f"{path} {number}": each for path in paths for number, each in enumerate(engines(path, threads))}
    prompts = {name: partial(restart, engine, PROMPT) for name, engine in named.items()}
    columns = [best_rates(interleaved_medians(prompts, 3, burst=1), PROMPT) | {LIMIT: threads * prompt_limit}]
    with ThreadPoolExecutor(threads) as pool:
        for start in STARTS:
            for engine in named.values():
                restart(engine, start)
            parts = np.ones((threads, (paths[0].stat().st_size + start * token_bytes) // 8 // threads), np.int64)
            calls = {name: partial(feed, TOKENS[:1]) for name, (_, feed) in named.items()}
            calls[f"{LIMIT} 0"] = lambda parts=parts: list(pool.map(np.max, parts))
            columns.append(best_rates(interleaved_medians(calls, ROUNDS, BURST), 1))
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="a .vmfb, and then any others")
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct", help="that they were made from")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    model, first = pyqpipe.load(options.model), pyqpipe.Generator(options.files[0], 1, CONTEXT)
    with ir_context():  # only the last token needs the output layer
        prompt_limit = multiplies_per_second() / sum(
            multiplies(each.op) for each in find_contractions(model.program)[:-1]
        )
    first.feed(TOKENS[:1])
    print(processor()[0])
    for threads in options.threads:
        columns = measure(options.files, threads, prompt_limit, first.cache_bytes // CONTEXT)
        rows = [[f"{threads} threads", f"a prompt of {PROMPT}", *(f"after {start}" for start in STARTS)]]
        for name in (*map(str, options.files), LIMIT):
            rows.append([Path(name).name, *(f"{each[name]:.0f} ({each[name] / each[LIMIT]:.0%})" for each in columns)])
        print("", *aligned(rows), sep="\n", flush=True)


if __name__ == "__main__":
    main()
