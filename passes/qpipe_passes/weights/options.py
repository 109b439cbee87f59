"""What a recipe can ask for weights, under the names that were released."""

from qpipe_passes.encodings.base import PruneOptions, WeightOptions

__all__ = ["PruneOptions", "WeightOptions"]
