"""How a model is used: how texts or images become its inputs, and what its output means.

It travels with the model, in its `.mlir` pair and its `.vmfb`.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Literal

from pyqpipe.session.language import LANGUAGE, TOKENIZER, Language
from qpipe_dialect.errors import Error

USAGE = "usage.json"

Task = Literal["vectors", "classes", "tags"]  # a vector for each input, a class for each, or a class for each token
Activation = Literal["softmax", "sigmoid", "none"]
Attached = Callable[[str], bytes | None]  # from the name of a file that travels with a model to its content


@dataclass(frozen=True)
class TextRules:
    """The tokenizer's own file says on which side texts are cut and padded."""

    max_tokens: int
    pads: bool = False  # whether padding is known to change nothing, so that texts of several lengths can share a call
    pairs: bool = False  # whether it judges only pairs of texts
    types: bool = True  # whether the second text of a pair gets its own token type
    prompts: dict[str, str] = field(default_factory=dict)
    prompt: str = ""  # goes before each text, unless the caller gives another


@dataclass(frozen=True)
class ImageRules:
    """An image is resized, cropped at its centre, and becomes `(pixel / 255 - mean) / std`."""

    resize: int | list[int] | None = None  # the shorter side, or the height and width
    crop: list[int] | None = None
    mean: list[float] = field(default_factory=lambda: [0.0])
    std: list[float] = field(default_factory=lambda: [1.0])
    interpolation: str = "bilinear"
    bgr: bool = False
    rounds_down: bool = False  # half a pixel in the crop's place: transformers does, and torchvision rounds to even


@dataclass(frozen=True)
class Usage:
    text: TextRules | None = None
    images: ImageRules | None = None
    task: Task | None = None
    output: str | None = None  # the one that holds the task's answer
    labels: list[str] = field(default_factory=list)
    activation: Activation = "softmax"  # from that output to the classes' scores

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_json(content: bytes) -> "Usage":
        try:
            fields = json.loads(content)
            text, images = fields.pop("text"), fields.pop("images")
            return Usage(text and TextRules(**text), images and ImageRules(**images), **fields)
        except (KeyError, TypeError, ValueError):
            raise Error("The model's preprocessing has settings that this pyqpipe lacks. Upgrade pyqpipe.") from None


@dataclass(frozen=True)
class Carried:
    """All that travels with a model."""

    usage: Usage = Usage()
    tokenizer: bytes | None = field(default=None, repr=False)
    language: Language | None = None

    @staticmethod
    def of(attached: Attached) -> "Carried":
        usage, language = attached(USAGE), attached(LANGUAGE)
        return Carried(
            Usage.from_json(usage) if usage else Usage(),
            attached(TOKENIZER),
            Language.from_json(language) if language else None,
        )

    def files(self) -> dict[str, bytes]:
        contents = {
            TOKENIZER: self.tokenizer,
            USAGE: None if self.usage == Usage() else self.usage.to_json(),
            LANGUAGE: self.language.to_json() if self.language else None,
        }
        return {name: content for name, content in contents.items() if content}


NOTHING = Carried()
