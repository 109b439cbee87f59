"""The passes that round activations, in their order, and those that run only when asked for."""

from qpipe_passes.base import Pass
from qpipe_passes.rewrite.correct_biases import CorrectBiases
from qpipe_passes.rewrite.insert_pairs import InsertPairs
from qpipe_passes.rewrite.remove_redundant_pairs import RemoveRedundantPairs

STAGE: tuple[Pass, ...] = (
    InsertPairs(),
    RemoveRedundantPairs(),
    CorrectBiases(),
)
ON_REQUEST: tuple[Pass, ...] = ()
