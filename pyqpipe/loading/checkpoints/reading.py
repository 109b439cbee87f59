"""The steps from a checkpoint to a model."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir

from pyqpipe.loading.checkpoints import encoders, exporting, files, tokenizers
from pyqpipe.loading.checkpoints.architectures import ARCHITECTURES
from pyqpipe.loading.checkpoints.blocks import Layers
from pyqpipe.loading.checkpoints.encoders import ENCODERS, IDS, LOGITS
from pyqpipe.loading.checkpoints.files import Checkpoint
from pyqpipe.loading.checkpoints.preprocessors import image_rules
from pyqpipe.loading.checkpoints.programs import Values, new_program
from pyqpipe.loading.checkpoints.settings import Settings
from pyqpipe.loading.checkpoints.tasks import Task, read_labels
from pyqpipe.loading.checkpoints.text import language_of
from pyqpipe.loading.module_names import name_by_modules, scopes_in_names
from pyqpipe.loading.onnx_import import import_model
from pyqpipe.loading.onnx_input import read_model
from pyqpipe.model import Model, header
from pyqpipe.session.answering.texts import roles_of
from pyqpipe.session.language import TOKENIZER
from pyqpipe.session.signature import TensorSpec
from pyqpipe.session.usage import Carried, ImageRules
from qpipe_dialect.attributes import write
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.store import WeightStore
from qpipe_passes.program import Program

Shapes = Mapping[str, Sequence[int]]

_BUFFERS = r".*(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias|embeddings\.(position|token_type)_ids)"  # made anew
_PRETRAINING = r"(cls|lm_head|vocab_\w+|(generator|discriminator)_\w+)\..*"
_UNHONOURED = {
    **dict.fromkeys(("quantization_config", "auto_map", "attn_logit_softcapping", "final_logit_softcapping")),
    **{"add_cross_attention": False, "is_encoder_decoder": False, "pruned_heads": {}},
}
_GENERATES, _PRETRAINS = ("ForCausalLM", "LMHeadModel"), ("ForMaskedLM", "ForPreTraining")
_NO_TOKENIZER = f"the checkpoint has no {TOKENIZER}, so the model takes tokens and no text"


def _model_class(config: Settings) -> str:
    classes = config.get("architectures") or [""]
    if not isinstance(classes, list) or not isinstance(classes[0], str):
        raise config.refusal("architectures", "It must be a list of classes.")
    return classes[0]


def _token_inputs(names: Sequence[str], shapes: Shapes, longest: int, rows: int | str) -> list[TensorSpec]:
    fixed = {tuple(shape) for shape in shapes.values()}
    for name, shape in shapes.items():
        fits = len(shape) == 2 and 1 <= shape[1] <= longest and (shape[0] == 1 or (rows != 1 and shape[0] > 0))
        if name not in names or not fits or len(fixed) > 1:
            wanted = "one row" if rows == 1 else "rows"
            raise Error(f"{name!r} cannot have the shape {list(shape)}. Give {IDS} {wanted} of up to {longest} tokens.")
    sizes = tuple(map(int, fixed.pop())) if fixed else (rows, "tokens")
    return [TensorSpec(name, "int64", sizes) for name in names]


def _digest(paths: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def _built(checkpoint: Checkpoint, program: Program) -> Model:
    """A model that was put together from blocks."""
    shards = [checkpoint.folder / name for name in checkpoint.shards()]
    write(program.module, header.SOURCE, _digest([checkpoint.folder / files.CONFIG, *shards]))
    write(program.module, header.SOURCE_BYTES, sum(shard.stat().st_size for shard in shards))
    return Model(program)


def _note_unread(model: Model, config: Settings) -> None:
    if unread := config.unread():
        notice = f"these settings are no part of the architecture, and are ignored: {', '.join(unread)}"
        model.program.notices.append(notice)


def _language_model(checkpoint: Checkpoint, shapes: Shapes) -> tuple[Model, Carried]:
    config = checkpoint.config
    architecture = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    config.only(**_UNHONOURED, is_causal=True)  # before the large download
    layers = Layers(checkpoint.tensors(checkpoint.shards()), WeightStore())
    longest = config.count(architecture.longest_name, architecture.longest)

    def build(inputs: Values) -> Values:
        return {LOGITS: architecture.build(config, layers, inputs[IDS], longest)}

    model = _built(checkpoint, new_program(_token_inputs([IDS], shapes, longest, 1), layers.store, build))
    layers.check_all_read(_BUFFERS)
    carried = language_of(checkpoint, longest)
    if not carried.tokenizer:
        model.program.notices.append(_NO_TOKENIZER)
    _note_unread(model, config)
    return model, carried


def _encoder(checkpoint: Checkpoint, head: str, shapes: Shapes) -> Model:
    config = checkpoint.config
    kind = ENCODERS[config.get("model_type")]
    config.only(**_UNHONOURED, is_causal=False)
    tensors = checkpoint.tensors(checkpoint.shards())
    renamed = {re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key)): each for key, each in tensors.items()}
    layers = Layers(renamed, WeightStore())

    def build(inputs: Values) -> Values:
        hidden = encoders.encode(kind, config, layers, inputs)
        return encoders.HEADS[head](kind, layers, hidden, 0 if head == "Model" else len(read_labels(config)))

    program = new_program(_token_inputs(kind.inputs, shapes, kind.longest(config), "batch"), layers.store, build)
    layers.check_all_read(rf"{_BUFFERS}|{_PRETRAINING}|(\w+\.)?pooler\..*")
    return _built(checkpoint, program)


def _own_onnx(checkpoint: Checkpoint, file: Path, shapes: Shapes, images: ImageRules | None) -> Model:
    """Exporters leave an image's sizes free, though the preprocessing fixes them."""
    if images and images.crop and not shapes:
        sizes: Any = onnx_ir.SymbolicDim("batch"), checkpoint.config.count("num_channels", 3), *images.crop
        shapes = {exporting.PIXELS: sizes}
    clean = read_model(file, shapes)
    name_by_modules(clean.model.graph, scopes_in_names(clean.model.graph))
    model = Model(import_model(clean), original=file)
    model.program.notices.append(f"the model is the checkpoint's own {file.relative_to(checkpoint.folder).as_posix()}")
    return model


def _takes_text(model: Model) -> bool:
    try:
        return bool(roles_of(model.signature.inputs))
    except Error:
        return False


def _other_model(checkpoint: Checkpoint, shapes: Shapes) -> tuple[Model, Carried]:
    config, task, images = checkpoint.config, Task(checkpoint), image_rules(checkpoint)
    name = _model_class(config) or ("ForImageClassification" if config.get("num_classes") else "Model")
    is_bare = bool(task.modules) or name.endswith(_PRETRAINS)
    head = "Model" if is_bare else next((each for each in exporting.HEADS if name.endswith(each)), "")
    tokenizer, labels, is_built = dict[str, Any](), list[str](), False
    if file := checkpoint.own_onnx():
        model = _own_onnx(checkpoint, file, shapes, images)
    elif not head:
        known = ", ".join((*_GENERATES, *_PRETRAINS, *exporting.HEADS))
        raise config.refusal("architectures", f"It knows classes that end in {known}. Export this one to ONNX.")
    elif is_built := config.get("model_type") in ENCODERS and head in encoders.HEADS:
        model = _encoder(checkpoint, head, shapes)
    else:
        model, tokenizer, labels = exporting.export(checkpoint, head, shapes, images, task.longest())
    notices = model.program.notices
    if name.endswith(_PRETRAINS) and not task.modules and not file:
        notices.append(f"the head for pretraining of {name} is left out, so it predicts no masked words")
    model, usage = task.finish(model, head)
    usage = replace(usage, labels=labels or usage.labels)
    model.program.sweep()
    content = None
    if _takes_text(model):
        if tokenizer := tokenizer or tokenizers.read_tokenizer(checkpoint):
            content = tokenizers.for_batches(checkpoint, tokenizer, lower_case=task.lower_case)
        else:
            notices.append(_NO_TOKENIZER)
        usage, length = replace(usage, text=(rules := task.text_rules(head))), model.signature.inputs[0].shape[-1]
        if isinstance(length, int) and length < rules.max_tokens:
            notices.append(f"its fixed shape cuts texts at {length} tokens, and the checkpoint at {rules.max_tokens}")
    elif images:
        usage = replace(usage, images=images)
    elif (checkpoint.folder / files.PREPROCESSOR).is_file():
        notices.append(f"pyqpipe does not apply its {files.PREPROCESSOR}, so give it arrays that are prepared that way")
    if is_built:
        _note_unread(model, config)
    return model, Carried(usage, content)


def _generates(checkpoint: Checkpoint) -> bool:
    config, name = checkpoint.config, _model_class(checkpoint.config)
    is_decoder = config.get("model_type") in ARCHITECTURES and (not name or name.endswith("Model"))
    return (is_decoder or name.endswith(_GENERATES)) and not (checkpoint.folder / files.MODULES).exists()


@ir_context()
def read_checkpoint(path: Path, shapes: Shapes | None = None) -> Model:
    try:
        checkpoint = Checkpoint(path)
        model, carried = (_language_model if _generates(checkpoint) else _other_model)(checkpoint, shapes or {})
    except Error as error:
        raise Error(f"{path.as_posix()}: {error}") from None
    for name, content in carried.files().items():
        model.program.attach(name, content)
    return replace(model, sources=checkpoint.sources())
