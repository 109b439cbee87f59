"""The commands for language models: build and generate."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pyqpipe
from pyqpipe.commands.accuracy import MaxSize
from pyqpipe.commands.options import (
    RECIPE_HELP,
    CacheType,
    Json,
    MinAgreement,
    MinSnr,
    ModelPath,
    TargetName,
    Threads,
    inputs_of,
    output_option,
    show,
    show_notices,
)
from pyqpipe.support.files import check_output
from qpipe_dialect.errors import Error

_HELD_OUT = 8  # one sample in so many


def _split(model: "pyqpipe.Model", data: Path) -> tuple[list[Any], list[Any], list[str]]:
    """The samples that calibrate, those that validate, and notices."""
    from pyqpipe.samples import read_samples
    from pyqpipe.samples.text import for_model

    samples = read_samples(for_model(data, model), model.signature.inputs)
    inputs = [batch.inputs for batch in samples]
    if len(inputs) < 2:
        raise Error(f"{data} gives one sample, and build needs one to calibrate and one to validate. Give more text.")
    return [each for at, each in enumerate(inputs) if at % _HELD_OUT != 1], inputs[1::_HELD_OUT], samples.notices


def build(
    model: ModelPath,
    output: Annotated[Path, output_option("OUT.vmfb")],
    data: Annotated[Path | None, typer.Option(help="Text to calibrate on. An eighth is held out, to validate.")] = None,
    recipe: Annotated[str, typer.Option(help=RECIPE_HELP)] = "w4a8",
    max_size: MaxSize = None,
    target: TargetName = "cpu",
    cache: CacheType = None,
    min_snr: MinSnr = None,
    min_agreement: MinAgreement = None,
    as_json: Json = False,
) -> None:
    """Compress, compile and validate a language model. Exits with 1, and writes nothing, if validation fails."""
    from pyqpipe.commands.build import check_compiled_output, describe_written
    from pyqpipe.compiler.targets import find_target
    from pyqpipe.support.progress import waiting
    from pyqpipe.validation.quality import Thresholds
    from qpipe_passes.lower.generation import AddGeneration, is_language_model

    check_compiled_output(output, inputs_of(model, recipe, data))
    given = {"min_snr": min_snr, "min_agreement": min_agreement}
    limits: Any = {name: value for name, value in given.items() if value is not None}
    if limits and not data:
        raise Error("A threshold needs text to judge the model on. Add --data.")
    chosen, _ = pyqpipe.Recipe.of(recipe), (find_target(target), Thresholds(**limits), cache and AddGeneration(cache))
    loaded = pyqpipe.load(model)
    if not is_language_model(loaded.program):
        raise Error(f"{model} is not a language model's checkpoint. For other models, use compile and validate.")
    check_output(output, loaded.sources)
    calibration, held_out, notices = (
        _split(loaded, data) if data else (None, None, ["without --data, it is not validated"])
    )
    small = pyqpipe.compress(loaded, chosen, calibration, check=False, max_size=max_size)
    with waiting("Compiling"):
        compiled = pyqpipe.compile(small, target, cache=cache)
    report = pyqpipe.validate(compiled, loaded, held_out, **limits) if held_out else None
    verdict = {"validation": report.to_dict() if report is not None else None}
    if report is not None and report.failed:
        show(as_json, {"files": [], **verdict}, f"{report}\n{output} was not written.")
        raise typer.Exit(1)
    compiled.save(output)
    fields, text = describe_written(small, output, (*compiled.notices, *notices))
    show(as_json, fields | verdict, text if report is None else f"{text}\n{report}")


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


COMMANDS = (build, generate)
