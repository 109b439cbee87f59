"""Ways to choose a table's entries. Points and entries are [count, vector length], and scalar entries are sorted."""

import numpy as np

_ROUNDS = 40
_SCALAR_SAMPLE, _VECTOR_SAMPLE = 1 << 20, 1 << 14  # more points hardly move the entries
_SLAB = 1 << 20
_LEAST_MASS = 1e-4


def nearest(points: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """The index of the entry that is nearest to each point."""
    indices, entries = np.empty(len(points), np.uint8), entries.astype(np.float64)
    is_scalar = points.shape[1] == 1
    step = _SLAB if is_scalar else _SLAB // len(entries)
    for start in range(0, len(points), step):
        slab = points[start : start + step]
        if is_scalar:
            indices[start : start + step] = ((entries[1:, 0] + entries[:-1, 0]) / 2).searchsorted(slab[:, 0])
        else:
            indices[start : start + step] = (np.square(entries).sum(1) / 2 - slab @ entries.T).argmin(1)
    return indices


def distinct(points: np.ndarray) -> np.ndarray:
    return np.unique(points)[:, None] if points.shape[1] == 1 else np.unique(points, axis=0)


def uniform(points: np.ndarray, count: int) -> np.ndarray:
    return np.linspace(float(points.min()), float(points.max()), count)[:, None]


def _scalar_kmeans(values: np.ndarray, count: int, masses: np.ndarray | None) -> np.ndarray:
    """On sorted values a cluster is a slice, so a round of Lloyd's algorithm needs only prefix sums."""
    if masses is None:
        values, masses = np.sort(values), np.broadcast_to(np.float32(1), values.shape)
    else:
        order = values.argsort()
        values, masses = values[order], masses[order]
    if len(values) > _SCALAR_SAMPLE:
        sample = np.linspace(0, len(values) - 1, _SCALAR_SAMPLE).astype(np.intp)
        values, masses = values[sample], masses[sample]
    values, masses = values.astype(np.float64), masses.astype(np.float64)
    gaps = np.diff(values)
    if np.count_nonzero(gaps) < count:
        return np.unique(values)
    # The best entries are about as dense as the cube root of the values' density, which the gaps measure.
    reach = np.cbrt(gaps * gaps * masses[1:]).cumsum()
    edges = np.unique([0, *1 + reach.searchsorted(np.arange(1, count) * (reach[-1] / count)), len(values)])
    sums, weights = (np.concatenate([[0], each.cumsum()]) for each in (values * masses, masses))
    for _ in range(_ROUNDS):
        while len(edges) <= count:  # an entry is unused, so the cluster that spreads most is split
            spans = values[edges[1:] - 1] - values[edges[:-1]]
            worst = (spans * spans * np.diff(edges)).argmax()
            cut = values.searchsorted(values[edges[worst]] + spans[worst] / 2, "right")
            edges = np.insert(edges, worst + 1, cut)
        totals, sizes = sums[edges], weights[edges]
        centres = (totals[1:] - totals[:-1]) / (sizes[1:] - sizes[:-1])
        moved = np.concatenate([[0], values.searchsorted((centres[1:] + centres[:-1]) / 2), edges[-1:]])
        if (moved == edges).all():
            break
        edges = moved if (moved[1:] > moved[:-1]).all() else np.unique(moved)
    return np.sort(centres)


def _vector_kmeans(points: np.ndarray, count: int) -> np.ndarray:
    """Lloyd's algorithm from a seeded k-means++ start."""
    random = np.random.default_rng(0)
    if len(points) > _VECTOR_SAMPLE:
        points = points[random.choice(len(points), _VECTOR_SAMPLE, replace=False)]
    points = points.astype(np.float64)
    chosen = [points[0]]
    distances = np.square(points - chosen[0]).sum(1)
    while len(chosen) < count and distances.any():
        chosen.append(points[random.choice(len(points), p=distances / distances.sum())])
        distances = np.minimum(distances, np.square(points - chosen[-1]).sum(1))
    centres = np.array(chosen)
    for _ in range(_ROUNDS // 2):
        labels = nearest(points, centres)
        sizes = np.bincount(labels, minlength=len(centres))[:, None]
        totals = np.stack([np.bincount(labels, column, len(centres)) for column in points.T], 1)
        np.divide(totals, sizes, out=centres, where=sizes > 0)
    return centres


def kmeans(points: np.ndarray, count: int, masses: np.ndarray | None = None) -> np.ndarray:
    """At most `count` entries. `masses` weigh scalar points."""
    if points.shape[1] > 1:
        return _vector_kmeans(points, count)
    if masses is not None:  # differences of prefix sums would lose a far smaller one
        masses = masses / masses.max() + _LEAST_MASS if masses.any() else None
    return _scalar_kmeans(points[:, 0], count, masses)[:, None]
