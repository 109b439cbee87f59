"""A checkpoint's tokenizer as one tokenizer.json, which does what transformers makes of all its files."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pyqpipe.loading.checkpoints.files import Checkpoint, read_json
from pyqpipe.session.language import TOKENIZER
from pyqpipe.support.text import read_text
from qpipe_dialect.errors import Error

Json = dict[str, Any]

# Their classes, in lower case and without the ending. Their model types are spelt alike.
_WORD_PIECES = ("bert", "convbert", "distilbert", "electra", "mobilebert", "mpnet", "squeezebert")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
_ROBERTA_TOKENS = {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")}
_ROBERTA_TOKENS |= {"cls_token": "<s>", "sep_token": "</s>"}
_SPECIAL = "special_tokens_map.json"
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def tokenizer_settings(checkpoint: Checkpoint) -> Json:
    folder = checkpoint.folder
    return read_json(folder / _SPECIAL) | read_json(folder / "tokenizer_config.json")


def special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: each.get("content") if isinstance(each, dict) else each for name, each in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _added_tokens(checkpoint: Checkpoint, settings: Json, words: Mapping[str, int], special: Json) -> list[Json]:
    if lacking := [special[role] for role in ("unk_token", "cls_token", "sep_token") if special[role] not in words]:
        raise Error(f"its vocabulary lacks the token {lacking[0]}. Download it again.")
    numbers = read_json(checkpoint.folder / "added_tokens.json")
    more = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    marks = [*special.values(), *(each for each in more if isinstance(each, str))]
    described = *read_json(checkpoint.folder / _SPECIAL).values(), *settings.values()
    flagged = {each.get("content"): each for each in described if isinstance(each, dict)}
    added = {at: {**_FLAGS, "content": text, "normalized": True, "special": False} for text, at in numbers.items()}
    for text in marks:
        if (at := numbers.get(text, words.get(text))) is not None:
            added[at] = {"content": text} | {key: flagged.get(text, {}).get(key, off) for key, off in _FLAGS.items()}
    added |= {int(at): _FLAGS | each for at, each in (settings.get("added_tokens_decoder") or {}).items()}
    return [{"id": at, **added[at]} for at in sorted(added)]


def _ends(words: Mapping[str, int], special: Json) -> Json:
    return {role: [special[f"{role}_token"], words[special[f"{role}_token"]]] for role in ("sep", "cls")}


def _from_vocabulary(checkpoint: Checkpoint, settings: Json) -> Json:
    """BERT's, of a checkpoint from before there was a tokenizer.json."""
    checkpoint.fetch(["vocab.txt", "added_tokens.json"])
    if not (file := checkpoint.folder / "vocab.txt").is_file():
        return {}
    words = {word: at for at, word in enumerate(read_text(file).removesuffix("\n").split("\n"))}
    special = _BERT_TOKENS | special_tokens(settings)
    model = {"unk_token": special["unk_token"], "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(checkpoint, settings, words, special),
        "normalizer": {"type": "BertNormalizer", "clean_text": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **_ends(words, special)},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", **model, "vocab": words},
    }


def _from_merges(checkpoint: Checkpoint, settings: Json) -> Json:
    """The same for RoBERTa."""
    checkpoint.fetch(["vocab.json", "merges.txt", "added_tokens.json"])
    words, file = read_json(checkpoint.folder / "vocab.json"), checkpoint.folder / "merges.txt"
    if not words or not file.is_file():
        return {}
    merges = [line for line in read_text(file).split("\n") if line and not line.startswith("#version")]
    special, spaces = _ROBERTA_TOKENS | special_tokens(settings), {"add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(checkpoint, settings, words, special),
        "pre_tokenizer": {"type": "ByteLevel", **spaces},
        "post_processor": {"type": "RobertaProcessing", **_ends(words, special), **spaces},
        "decoder": {"type": "ByteLevel", **spaces},
        "model": {"type": "BPE", "vocab": words, "merges": merges},
    }


def read_tokenizer(checkpoint: Checkpoint) -> Json:
    """Empty if it has none that can be read without transformers."""
    settings, config = tokenizer_settings(checkpoint), checkpoint.config
    named = settings.get("tokenizer_class") or config.get("tokenizer_class") or config.get("model_type")
    kind = re.sub(r"tokenizer(fast)?$", "", str(named).lower())
    tokenizer = read_json(checkpoint.folder / TOKENIZER)
    if not tokenizer and kind in _WORD_PIECES and kind != "mpnet":
        tokenizer = _from_vocabulary(checkpoint, settings)
    if not tokenizer and kind == "roberta":
        tokenizer = _from_merges(checkpoint, settings)
    if not tokenizer:
        return {}
    own = checkpoint.settings("tokenizer_config.json")
    if kind in _WORD_PIECES and (tokenizer.get("normalizer") or {}).get("type") == "BertNormalizer":
        tokenizer["normalizer"] |= {
            "lowercase": own.flag("do_lower_case", True),
            "strip_accents": None if own.get("strip_accents") is None else own.flag("strip_accents"),
            "handle_chinese_chars": own.flag("tokenize_chinese_chars", True),
        }
    if "add_prefix_space" in own and (tokenizer.get("pre_tokenizer") or {}).get("type") == "ByteLevel":
        tokenizer["pre_tokenizer"]["add_prefix_space"] = own.flag("add_prefix_space")
    for role in ("bos", "eos"):
        token = json.dumps(special_tokens(settings).get(f"{role}_token"))
        if own.flag(f"add_{role}_token") and token not in json.dumps(tokenizer.get("post_processor")):
            raise own.refusal(f"add_{role}_token", f"Its {TOKENIZER} adds none. Save both again with transformers.")
    return tokenizer


def for_batches(checkpoint: Checkpoint, tokenizer: Json, *, lower_case: bool) -> bytes:
    """With the token to pad with and the side to cut. Padding on the right leaves a text's positions as they are."""
    own = checkpoint.settings("tokenizer_config.json")
    own.only(split_special_tokens=False)
    side = own.choice("truncation_side", ("left", "right"), "right").title()
    numbers = {each.get("content"): each.get("id") for each in tokenizer.get("added_tokens") or ()}
    pad = numbers.get(special_tokens(tokenizer_settings(checkpoint)).get("pad_token"))
    pad = checkpoint.config.get("pad_token_id") if pad is None else pad
    normalizer = tokenizer.get("normalizer")
    if lower_case and not (normalizer or {}).get("lowercase"):
        normalizer = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *filter(None, [normalizer])]}
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_id": pad or 0, "pad_type_id": 0, "pad_token": ""}
    cut = {"direction": side, "max_length": 2**31, "strategy": "LongestFirst", "stride": 0}
    changes = {"normalizer": normalizer, "padding": padding, "truncation": cut}
    return json.dumps(tokenizer | changes, separators=(",", ":")).encode()
