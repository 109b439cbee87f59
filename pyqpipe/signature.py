"""The names, types and shapes of a model's inputs and outputs."""

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. A string in `shape` is a dynamic dimension: equal names mean equal sizes; "?" has none."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "Signature":
        fields = json.loads(text)
        inputs, outputs = (
            tuple(TensorSpec(spec["name"], spec["dtype"], tuple(spec["shape"])) for spec in fields[side])
            for side in ("inputs", "outputs")
        )
        return Signature(inputs, outputs)
