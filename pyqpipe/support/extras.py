"""Libraries that only some users need."""

import importlib
from typing import Any

from qpipe_dialect.errors import Error


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error(f"{purpose} needs the extra `{extra}`. In pyqpipe's folder: pip install '.[{extra}]'") from None
