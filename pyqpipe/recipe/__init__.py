"""What the user asks of compression."""

from pyqpipe.recipe.recipe import PRESETS, Recipe

__all__ = ["PRESETS", "Recipe"]
