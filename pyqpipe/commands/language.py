"""The command that generates text."""

from pathlib import Path
from typing import Annotated

import typer

import pyqpipe
from pyqpipe.commands.options import Threads, show_notices


def generate(
    model: Annotated[Path, typer.Argument(metavar="MODEL.vmfb", help="A compiled language model.")],
    prompt: Annotated[str, typer.Argument(help="A user's message, or text to continue if there is no chat template.")],
    max_tokens: Annotated[int | None, typer.Option(help="By default, all that fit in the context.")] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, typer.Option(help="Samples from so many of the likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Samples from the likeliest tokens that reach this probability.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continues the prompt, without the chat template.")] = False,
    context: Annotated[int | None, typer.Option(help="Tokens in the cache. By default up to 4096.")] = None,
    threads: Threads = None,
) -> None:
    """Answer a prompt, and print the text as it comes."""
    generator = pyqpipe.Generator(model, threads, context)
    message = prompt if raw or not generator.has_chat_template else [{"role": "user", "content": prompt}]
    for text in generator.generate(message, max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed):
        print(text, end="", flush=True)
    print()
    if generator.was_cut and max_tokens is None:
        show_notices([f"the answer was cut, since the context of {generator.context:,} tokens is full"])


COMMANDS = (generate,)
