from typing import Any, ClassVar

from torch_mlir import ir

class Operation(ir.OpView):
    OPERATION_NAME: ClassVar[str]
    def __init_subclass__(
        cls, *, name: str | None = None, traits: list[type] | None = None, dialect: type | None = None
    ) -> None: ...

def __getattr__(name: str) -> Any: ...
