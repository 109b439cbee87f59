"""The steps from a checkpoint to a model."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import func

from pyqpipe.loading.checkpoints import files
from pyqpipe.loading.checkpoints.architectures import ARCHITECTURES, Architecture
from pyqpipe.loading.checkpoints.blocks import Layers, width_of
from pyqpipe.loading.checkpoints.settings import Settings
from pyqpipe.loading.checkpoints.text import text_files
from pyqpipe.model import Model, header
from pyqpipe.session.language import TOKENIZER
from pyqpipe.session.signature import Signature, TensorSpec
from qpipe_dialect.attributes import to_attribute, write
from qpipe_dialect.context import ir_context
from qpipe_dialect.errors import Error
from qpipe_dialect.store import WeightStore
from qpipe_dialect.tensors import tensor_type
from qpipe_passes.program import Program

_IDS, _OPSET = "input_ids", 21
_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")  # which transformers computes anew
_UNHONOURED = {
    **dict.fromkeys(("quantization_config", "auto_map", "attn_logit_softcapping", "final_logit_softcapping")),
    **{"add_cross_attention": False, "is_encoder_decoder": False, "is_causal": True, "pruned_heads": {}},
}


def _architecture(config: Settings) -> Architecture:
    architecture = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    classes = config.get("architectures") or []
    if not isinstance(classes, list) or not all(str(each).endswith(("ForCausalLM", "Model")) for each in classes):
        raise config.refusal("architectures", "Give a model that predicts the next token.")
    config.only(**_UNHONOURED)
    return architecture


def _tokens(shapes: Mapping[str, Sequence[int]], longest: int) -> int | None:
    for name, shape in shapes.items():
        if name != _IDS or len(shape) != 2 or shape[0] != 1 or not 1 <= shape[1] <= longest:
            raise Error(f"{name!r} cannot have the shape {list(shape)}. Give {_IDS} one row of up to {longest} tokens.")
    return int(shapes[_IDS][1]) if shapes else None


def _program(architecture: Architecture, config: Settings, layers: Layers, longest: int, tokens: int | None) -> Program:
    module, kind = ir.Module.create(), tensor_type((1, tokens), np.int64)
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", ([kind], []))
    with ir.InsertionPoint(body := main.add_entry_block([ir.Location.name(_IDS)])):
        logits = architecture.build(config, layers, body.arguments[0], longest)
        func.ReturnOp([logits])
    write(main, "function_type", ir.TypeAttr.get(ir.FunctionType.get([kind], [logits.type])))
    write(main, header.OPSET, to_attribute(_OPSET, signed=True))
    shape = (1, tokens or "tokens")
    inputs, outputs = TensorSpec(_IDS, "int64", shape), TensorSpec("logits", "float32", (*shape, width_of(logits)))
    write(module.operation, header.SIGNATURE, Signature((inputs,), (outputs,)).to_json())
    return Program(module.operation.clone(ip=False), layers.store)


def _digest(paths: Sequence[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def _read(path: Path, shapes: Mapping[str, Sequence[int]]) -> Model:
    folder = files.fetch(path, [*files.SMALL_FILES])
    if not (folder / files.CONFIG).is_file():
        raise Error(f"it has no {files.CONFIG}. Give a checkpoint as transformers saves it.")
    config = Settings(files.read_json(folder / files.CONFIG))
    architecture = _architecture(config)  # before the large download
    names = files.shard_names(folder)
    shards = [*map(files.fetch(path, names).joinpath, names)]
    layers = Layers({key: each for shard in shards for key, each in files.list_tensors(shard).items()}, WeightStore())
    longest = config.count(architecture.longest_name, architecture.longest)
    program = _program(architecture, config, layers, longest, _tokens(shapes, longest))
    if spare := sorted(key for key in layers.unread if not _BUFFERS.fullmatch(key)):
        raise Error(
            f"it has tensors that its architecture does not use, such as {spare[0]}. "
            "Check that config.json and the weights are of one model."
        )
    for name, content in (attached := text_files(folder, config, longest)).items():
        program.attach(name, content)
    if TOKENIZER not in attached:
        program.notices.append(f"the checkpoint has no {TOKENIZER}, so the model takes tokens and no text")
    if unread := config.unread():
        program.notices.append(f"these settings are no part of the architecture, and are ignored: {', '.join(unread)}")
    write(program.module, header.SOURCE, _digest([folder / files.CONFIG, *shards]))
    write(program.module, header.SOURCE_BYTES, sum(shard.stat().st_size for shard in shards))
    return Model(program, sources=(*shards, *(folder / name for name in files.SMALL_FILES)))


@ir_context()
def read_checkpoint(path: Path, shapes: Mapping[str, Sequence[int]] | None = None) -> Model:
    try:
        return _read(path, shapes or {})
    except Error as error:
        raise Error(f"{path.as_posix()}: {error}") from None
