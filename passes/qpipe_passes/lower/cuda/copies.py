"""Copies to shared memory, which run ahead of the warps that multiply where the GPU can do that."""

from collections.abc import Sequence

import numpy as np

from qpipe_passes.lower.control import branch, for_
from qpipe_passes.lower.cuda.architectures import Architecture
from qpipe_passes.lower.cuda.block import Buffer
from qpipe_passes.lower.expr import Expr, select
from qpipe_passes.lower.gpu.block import WIDEST, int32
from qpipe_passes.lower.gpu.loader import Loader, Patch, Place


def _fill(place: Place, size: int) -> Expr:
    word = np.dtype(f"u{min(size, 4)}")
    return place.fill(word).broadcast(size // word.itemsize)


def _read(source: Buffer, place: Place, size: int) -> Expr:
    loaded = (source + place.safe_offset).read(size)
    if place.inside is None:
        return loaded
    fill = _fill(place, size)
    return select(place.inside, loaded.view(fill.dtype), fill)


def _start_copy(source: Buffer, place: Place, target: Buffer, size: int) -> None:
    branch(
        True if place.inside is None else place.inside,
        lambda: target.block.copy(source + place.offset, target, size),
        lambda: target.write(_fill(place, size)),
    )


def start_copies(
    isa: Architecture, source: Buffer, places: Sequence[Place], targets: Sequence[Buffer], size: int
) -> None:
    """Of `size` bytes each. They have arrived after `Block.wait`, if the GPU has that."""
    if isa.copies_async and size >= 4:
        for place, target in zip(places, targets, strict=True):
            _start_copy(source, place, target, size)
    else:
        for loaded, target in zip([_read(source, place, size) for place in places], targets, strict=True):
            target.write(loaded)


def copy_rows(
    isa: Architecture,
    loader: Loader,
    source: Buffer,
    patches: Sequence[Patch],
    targets: Sequence[Buffer],
    at: Expr,
    ragged: bool,
) -> None:
    """16 bytes of each patch, from element `at` on."""
    itemsize, count = source.dtype.itemsize, loader.run(source)
    with for_(0, WIDEST // itemsize, count) as piece:
        places = loader.places(source, patches, at + int32(piece), ragged=ragged)
        start_copies(isa, source, places, [target + piece for target in targets], count * itemsize)
