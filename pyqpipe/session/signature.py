"""The names, types and shapes of a model's inputs and outputs."""

import json
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. A string in `shape` is a dynamic dimension: equal names mean equal sizes; "?" has none."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    bounds: tuple[int, int] | None = None  # the lowest and highest value of an input that indexes a table
    declared: str | None = None  # a type of ml_dtypes, such as bfloat16, that the model holds in `dtype`
    features: bool = False  # whether an output is known to hold features, whose largest is no class

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self, dict_factory=_stated))

    @staticmethod
    def from_json(text: str) -> "Signature":
        fields = json.loads(text)
        return Signature(tuple(map(_spec, fields["inputs"])), tuple(map(_spec, fields["outputs"])))


def _stated(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name not in ("declared", "features") or value}


def _spec(fields: dict[str, Any]) -> TensorSpec:
    bounds = fields.get("bounds")
    stated = {name: fields[name] for name in ("declared", "features") if name in fields}
    return TensorSpec(fields["name"], fields["dtype"], tuple(fields["shape"]), bounds and tuple(bounds), **stated)
