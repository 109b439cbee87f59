"""Libraries that only some users need, and that are imported when they do."""

import importlib
import shlex
from typing import Any

from qpipe_dialect.errors import Error

# What to install for each purpose. The extras of pyproject.toml list the same.
PACKAGES = {
    "images": ["pillow>=10"],
    "text": ["huggingface-hub>=0.30", "jinja2>=3.1.6", "tokenizers>=0.20"],
    "torch": ["onnxscript==0.7.2", "torch>=2.13", "transformers>=5"],
    "timm": ["onnxscript==0.7.2", "timm>=1.0.16", "torch>=2.13"],
}


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error(f"{purpose} needs the extra `{extra}`: pip install {shlex.join(PACKAGES[extra])}") from None
