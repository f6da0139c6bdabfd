"""Tell the copies in a table from separate observations that happen to be equal."""

import numpy as np
from numpy import ndarray

# Repeats are copies unless chance explains at least this share of them.
BY_CHANCE = 0.1


def distinct_rows(keys: ndarray, targets: ndarray, used: ndarray) -> tuple[ndarray, ndarray]:
    """The rows to keep, and for each given row its place among them, or -1.

    Copies become one heavier row, so that none is judged by its own copy.
    """
    rows, places = np.flatnonzero(used), np.full(len(used), -1)
    places[rows] = np.arange(len(rows))
    if len(np.unique(keys[rows, 0] + 1j * keys[rows, -1])) == len(rows):  # Quick, and usual.
        return rows, places
    table = _as_items(np.column_stack([keys[rows], targets[rows]]))
    _, first, inverse, counts = np.unique_all(table)
    repeats, kept = len(rows) / len(first) - 1, rows[first]
    if not repeats or _by_chance(keys[kept], targets[kept], counts) >= BY_CHANCE * min(repeats, 1):
        return rows, places
    places[rows] = first.argsort().argsort()[inverse]
    return np.sort(kept), places


def _by_chance(keys: ndarray, targets: ndarray, times: ndarray) -> float:
    """About how many of these distinct rows, seen so many `times`, a new one would equal."""
    cells, fineness = float(len(keys)), 1.0
    for column in keys.T:
        values, counts = np.unique(column, return_counts=True)
        cells *= _agreement(counts)
        if len(gaps := np.diff(values)):  # Uneven gaps leave room for values not yet seen.
            fineness = min(fineness, gaps.min() / np.median(gaps))
    # That takes the columns to be independent. Rows that share a key show it where they are not.
    same_key = np.unique_all(_as_items(keys))
    sharers = np.average(same_key.counts[same_key.inverse_indices] - 1, weights=times)
    alike = _agreement(np.unique_counts(_as_items(targets.reshape(len(keys), -1))).counts)
    return max(cells * fineness, sharers * alike)


def _agreement(counts: ndarray) -> float:
    """The chance that two draws give the same value."""
    return float(np.square(counts / counts.sum()).sum())


def _as_items(table: ndarray) -> ndarray:
    """Each row as one value, with -0 as 0."""
    table = np.ascontiguousarray(table + 0.0)
    return table.view(np.dtype((np.void, table.itemsize * table.shape[1])))[:, 0]
