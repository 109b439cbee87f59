"""Bit packing: row-major, least significant bit first, with no padding but in the last byte."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def _positions(bits: int) -> list[tuple[int, int]]:
    """The byte and the shift of each value in the shortest run that ends on a byte."""
    return [divmod(index * bits, 8) for index in range(8 // math.gcd(bits, 8))]


def pack(values: np.ndarray, bits: int) -> np.ndarray:
    """The low `bits` bits of each value, as bytes. Signed values are two's complement."""
    positions = _positions(bits)
    flat = values.astype(np.uint8).reshape(-1) & np.uint8(2**bits - 1)
    runs = np.pad(flat, (0, -flat.size % len(positions))).reshape(-1, len(positions))
    packed = np.zeros((len(runs), len(positions) * bits // 8), np.uint8)
    for index, (byte, shift) in enumerate(positions):
        packed[:, byte] |= runs[:, index] << shift
        if shift + bits > 8:
            packed[:, byte + 1] |= runs[:, index] >> (8 - shift)
    return packed.reshape(-1)[: packed_size(flat.size, bits)]


def unpack(packed: np.ndarray, bits: int, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    positions = _positions(bits)
    width = len(positions) * bits // 8
    runs = np.pad(packed, (0, -packed.size % width)).reshape(-1, width)
    values = np.empty((len(runs), len(positions)), np.uint8)
    for index, (byte, shift) in enumerate(positions):
        values[:, index] = runs[:, byte] >> shift
        if shift + bits > 8:
            values[:, index] |= runs[:, byte + 1] << (8 - shift)
    values <<= 8 - bits  # shifting back down clears the high bits, or extends the sign
    signed = np.dtype(dtype).kind == "i"
    fields = values.view(np.int8 if signed else np.uint8) >> (8 - bits)
    return fields.reshape(-1)[: math.prod(shape)].reshape(shape).astype(dtype, copy=False)
