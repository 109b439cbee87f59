"""The passes that fake-quantize activations, in their order."""

from qpipe_passes.base import Pass
from qpipe_passes.rewrite.correct_biases import CorrectBiases
from qpipe_passes.rewrite.insert_pairs import InsertPairs
from qpipe_passes.rewrite.remove_redundant_pairs import RemoveRedundantPairs

STAGE: tuple[Pass, ...] = (
    InsertPairs(),
    RemoveRedundantPairs(),
    CorrectBiases(),
)
