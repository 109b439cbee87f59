"""Text files, as any editor saves them."""

import re
from pathlib import Path

import webencodings

from qpipe_dialect.errors import Error


def read_text(path: Path) -> str:
    """UTF-8, or what its byte order mark says. Every line ends in \\n."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", "strict")
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Error(f"{path} is not UTF-8 text, at line {line}. Save it in that encoding.") from None
    return re.sub(r"\r\n?", "\n", text)
