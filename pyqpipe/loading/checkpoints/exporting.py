"""A checkpoint of any other architecture, by way of transformers and PyTorch's exporter."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pyqpipe.loading import torch_input
from pyqpipe.loading.checkpoints.encoders import IDS, LOGITS, MASK, TYPES
from pyqpipe.loading.checkpoints.files import WEIGHTS, Checkpoint
from pyqpipe.loading.checkpoints.programs import extend
from pyqpipe.model import Model
from pyqpipe.session.usage import ImageRules
from pyqpipe.support.extras import require
from pyqpipe.support.progress import waiting
from qpipe_dialect.errors import Error

PIXELS, SOUND = "pixel_values", "input_values"
# What may end the name of a model's class. transformers has an AutoModel for each.
HEADS = (
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForImageClassification"),
    *("ForImageClassificationWithTeacher", "ForSemanticSegmentation", "ForAudioClassification", "ForCTC", "Model"),
)
_VOCABULARIES = ["vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "*.model"]
# By default, transformers may fetch kernels from the hub, and run them.
_NO_CODE = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False, "attn_implementation": "eager"}
_LONG = 300  # tokens: past the windows of local attention, where a model may take another branch
_AGREEMENT = 1e-3

Arrays = dict[str, np.ndarray]


class Exported(NamedTuple):
    model: Model
    tokenizer: dict[str, Any]  # as transformers sets it up
    labels: list[str]  # those that the library knows, and the checkpoint does not list


def _library(checkpoint: Checkpoint, name: str) -> Any:
    is_timm = "pretrained_cfg" in checkpoint.config
    purpose = f"a model of the type {checkpoint.config.get('architecture' if is_timm else 'model_type')!r}"
    return require(name, "timm" if is_timm else "torch", purpose)


def _from_transformers(checkpoint: Checkpoint, head: str) -> tuple[Any, bool]:
    """The module, and whether transformers has made up a pooler for it."""
    transformers, config = _library(checkpoint, "transformers"), checkpoint.config
    own = str((config.get("architectures") or [""])[0])
    is_own = own.endswith("EncoderModel") or (head != "Model" and hasattr(transformers, own))
    if head == "Model" and not is_own:
        config.only(is_encoder_decoder=False)
    checkpoint.tensors(checkpoint.shards())  # downloads them, and refuses pickles
    transformers.utils.logging.disable_progress_bar()
    with torch_input.explained("transformers cannot read it", "Upgrade transformers, or export the model to ONNX."):
        kind = getattr(transformers, own if is_own else f"AutoModel{head.removesuffix('Model')}")
        module, found = kind.from_pretrained(checkpoint.folder, dtype="float32", output_loading_info=True, **_NO_CODE)
    module.config.use_cache = False
    if lacking := sorted(key for key in found["missing_keys"] if head != "Model" or "pooler." not in key):
        raise Error(f"it has no tensor {lacking[0]}. Check that config.json and all the weights are of one model.")
    return module, bool(found["missing_keys"])


def _from_timm(checkpoint: Checkpoint) -> tuple[Any, list[str]]:
    """The module, with the names that transformers has for its input and its output; and ImageNet's labels."""
    timm = _library(checkpoint, "timm")
    checkpoint.tensors([WEIGHTS])
    with torch_input.explained("timm cannot read it", "Upgrade timm, or export the model to ONNX."):
        module = timm.create_model(f"local-dir:{checkpoint.folder}", pretrained=True).eval()
    forward, output = module.forward, LOGITS if module.num_classes else "pooler_output"
    module.forward, module.main_input_name = lambda pixel_values: {output: forward(pixel_values)}, PIXELS
    subset = "label_names" not in checkpoint.config and timm.data.infer_imagenet_subset(module)
    return module, list(
        map(timm.data.ImageNetInfo(subset).index_to_description, range(module.num_classes))
    ) if subset else []


def _tokenizer(checkpoint: Checkpoint) -> Any:
    checkpoint.fetch(_VOCABULARIES)
    if not any(any(checkpoint.folder.glob(name)) for name in ("tokenizer.json", *_VOCABULARIES)):
        return None
    with torch_input.explained("transformers cannot read its tokenizer", "Add a tokenizer.json."):
        return _library(checkpoint, "transformers").AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )


def _trials(module: Any, tokenizer: Any, images: ImageRules | None, longest: int) -> list[Arrays]:
    """The first is traced, and all are checked."""
    rng, name = np.random.default_rng(0), module.main_input_name
    if name == PIXELS and images and images.crop:
        channels = getattr(getattr(module, "config", None), "num_channels", len(images.mean))
        return [{name: rng.standard_normal((rows, channels, *images.crop), np.float32)} for rows in (2, 1)]
    if name == SOUND:
        return [{name: rng.standard_normal(shape, np.float32)} for shape in ((2, 16000), (1, 23456))]
    if name != IDS:
        raise Error(
            f"it takes {name}, and does not say how to prepare those in a way that pyqpipe knows. Export it to ONNX, "
            "or give pyqpipe.load the module and example_inputs."
        )
    names = [IDS, MASK, *[TYPES] * bool(tokenizer and TYPES in tokenizer.model_input_names)]
    trials = []
    for rows, length in (2, min(16, longest - 1)), (3, 5), (1, min(_LONG, longest)):
        mask = np.ones((rows, length), np.int64)
        mask[1:, -2:] = 0  # or the trace may leave the mask out
        ids = rng.integers(module.config.vocab_size // 2, module.config.vocab_size * 3 // 4, mask.shape)
        trials.append(dict(zip(names, (ids, mask, np.zeros_like(mask)), strict=False)))
    return trials


def _check(torch: Any, module: Any, model: Model, trials: Sequence[Arrays]) -> None:
    """A trace follows one branch of the model's code, and other sizes may take another."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    assert model.proto
    with torch_input.explained("its export cannot be checked", "Export the model to ONNX yourself."), torch.no_grad():
        session = onnxruntime.InferenceSession(model.proto.SerializeToString(), providers=["CPUExecutionProvider"])
        first = session.get_outputs()[0].name
        runs = [
            (session.run([first], {each.name: trial[each.name] for each in session.get_inputs()})[0], trial)
            for trial in trials
        ]
        expected = [module(**{name: torch.tensor(x) for name, x in trial.items()})[first].numpy() for trial in trials]
    for (actual, trial), right in zip(runs, expected, strict=True):
        if actual.shape != right.shape or not np.linalg.norm(actual - right) <= _AGREEMENT * np.linalg.norm(right):
            shape = list(next(iter(trial.values())).shape)
            raise Error(
                f"PyTorch's export of it is wrong for inputs of {shape}. Give pyqpipe.load the module, with "
                "example_inputs of the one size that you need."
            )


def export(
    checkpoint: Checkpoint, head: str, shapes: Mapping[str, Sequence[int]], images: ImageRules | None, longest: int
) -> Exported:
    checkpoint.config.only(auto_map=None, quantization_config=None, text_config=None, vision_config=None)
    with waiting("Exporting from PyTorch"), torch_input.quiet():
        torch, _ = (_library(checkpoint, name) for name in ("torch", "onnxscript"))
        if "pretrained_cfg" in checkpoint.config:
            (module, labels), is_made_up = _from_timm(checkpoint), False
        else:
            (module, is_made_up), labels = _from_transformers(checkpoint, head), []
        tokenizer = _tokenizer(checkpoint) if module.main_input_name == IDS else None
        trials = _trials(module, tokenizer, images, longest)
        second = {IDS: {1: "tokens"}, SOUND: {1: "time"}}.get(module.main_input_name, {})
        model = torch_input.read_torch(module, shapes, trials[0], {name: {0: "batch", **second} for name in trials[0]})
        _check(torch, module, model, trials[1:])
    if is_made_up:
        kept = [spec.name for spec in model.signature.outputs if spec.name != "pooler_output"]
        extend(model.program, lambda values: {name: values[name] for name in kept})
        model = replace(model, pooled_from=tuple(kept))
    library = getattr(tokenizer, "backend_tokenizer", None)
    return Exported(model, json.loads(library.to_str()) if library else {}, labels)
