"""Spends bytes where they buy the most."""

import numpy as np


def allocate(sizes: np.ndarray, costs: np.ndarray, room: float) -> np.ndarray:
    """A column for each row, with a small sum of `costs` and `sizes` that sum to at most `room`.

    Sizes grow along each row. From the first column on, it takes the step that saves the most for each byte and fits.
    """
    chosen, rows = np.zeros(len(sizes), int), np.arange(len(sizes))
    while True:
        more, saved = sizes - sizes[rows, chosen, None], costs[rows, chosen, None] - costs
        fits = (more > 0) & (more <= room - sizes[rows, chosen].sum())
        if not fits.any():
            return chosen
        row, column = np.unravel_index(np.where(fits, saved / np.maximum(more, 1), -np.inf).argmax(), sizes.shape)
        chosen[row] = column
