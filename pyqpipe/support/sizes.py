"""Sizes, as people write them."""

import math
import re

from qpipe_dialect.errors import Error

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: int | str, whole: int) -> int:
    """Bytes, from a number, or from text such as "20MB" or "25%" of the `whole`."""
    found = re.fullmatch(r"\s*([0-9]*\.?[0-9]+(?:e\+?[0-9]+)?)\s*(?:(%)|([kmg]i?|)b?)\s*", str(size).lower())
    count = float(found[1]) * (whole / 100 if found[2] else _UNITS[found[3]]) if found else 0
    if not 1 <= count < math.inf:
        raise Error(f"The size {size!r} cannot be read. Write it as 20MB, as 25%, or as a number of bytes.")
    return int(count)
