"""The ways to store a weight. Each is one object in one file, and importing it here registers it."""

from qpipe_passes.encodings import affine as affine
from qpipe_passes.encodings import blocks as blocks
from qpipe_passes.encodings import float16 as float16
from qpipe_passes.encodings import fp8 as fp8
from qpipe_passes.encodings import mxfp4 as mxfp4
from qpipe_passes.encodings import nf4 as nf4
from qpipe_passes.encodings import palettes as palettes
from qpipe_passes.encodings import plain as plain
