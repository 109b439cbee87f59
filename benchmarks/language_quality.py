"""KL divergence from float of pyqpipe's and llama.cpp's files, on WikiText and on Python source.

    python benchmarks/language_quality.py --data DIR chat.vmfb IQ4_NL.gguf [more files of either kind]

It needs llama-cpp-python. It reads the start of WikiText, so calibrate on a later part.
"""

import argparse
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import pyqpipe
from pyqpipe.samples import Batch
from pyqpipe.session.generation.text import Tokenizer
from pyqpipe.session.language import TOKENIZER
from pyqpipe.simulation.opened import Simulation
from pyqpipe.simulation.tokens import Predictions
from pyqpipe.support.tables import aligned
from qpipe_dialect.context import ir_context

WINDOW, WINDOWS = 512, 8


@ir_context()
def windows(model: pyqpipe.Model, text: str) -> np.ndarray:
    tokenizer = Tokenizer(model.program.attached(TOKENIZER) or b"")
    ids = tokenizer.encode(text[: 8 * WINDOWS * WINDOW], add_special_tokens=False)
    return np.array(ids[: WINDOWS * WINDOW]).reshape(WINDOWS, 1, WINDOW)


def runner(path: Path) -> Callable[[np.ndarray], Any]:
    """From a window to its logits. Both tools go through their caches, as they do when they generate."""
    if path.suffix == ".vmfb":
        generator = pyqpipe.Generator(path, 1, WINDOW)
        return lambda ids: (generator.reset(), generator.feed(ids[0].tolist(), all_logits=True))[1][None]
    from llama_cpp import Llama

    peer = Llama(str(path), n_ctx=WINDOW, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    return lambda ids: (peer.reset(), peer.eval(ids[0].tolist()), peer.scores[None, :WINDOW])[2]


def compare(model: pyqpipe.Model, files: list[Path], texts: Mapping[str, str]) -> list[list[str]]:
    exact, runners = Simulation(model.program), {path: runner(path) for path in files}
    rows = [["text", "file", "MB", "KL", "more perplexity", "same top token"]]
    for kind, text in texts.items():
        sums, same = {path: Predictions() for path in files}, dict.fromkeys(files, 0)
        for ids in windows(model, text):
            expected = exact.answer(Batch({"input_ids": ids}, 1))["logits"]
            for path, run in runners.items():
                sums[path].add(actual := run(ids), expected, ids)
                same[path] += int((actual.argmax(-1) == expected.argmax(-1)).sum())
        for path, each in sums.items():
            more = np.expm1((each.surprise - each.float_surprise) / each.followed)
            figures = f"{each.kl_divergence:.4f}", f"{more:.1%}", f"{same[path] / each.count:.1%}"
            rows.append([kind, path.name, f"{path.stat().st_size / 1e6:.2f}", *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct", help="that they were made from")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    options = parser.parse_args()
    wikitext = (options.data / "wikitext2/valid.txt").read_text("utf-8")
    texts = {"WikiText": wikitext, "Python": inspect.getsource(argparse)}
    print(*aligned(compare(pyqpipe.load(options.model), options.files, texts)), sep="\n")


if __name__ == "__main__":
    main()
