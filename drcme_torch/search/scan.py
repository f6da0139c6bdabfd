"""Exact Euclidean and cosine search on the CPU, in one pass over the keys.

A float32 product gives a lower bound on each squared distance, rounding included. Only a row whose
bound could beat the query's farthest kept row is measured, in float64, and enters its heap.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..first_order import refuse_second_derivative
from ..kernels import compiled, launch
from .simd import LANES, ROWS, VECTORS, lowest_bit, mark_close

FAR = 1e100  # The distance of padding: finite, so that it makes no NaN in a gradient.
PANEL = LANES * VECTORS
TILE = 8 * ROWS
BLOCK = 256  # Queries that share one pass over the keys.
_NO_TAGS = torch.empty(0, dtype=torch.long)
_NO_MASK = torch.empty(0, 0, dtype=torch.bool)


def scan(
    points: Tensor,
    keys: Tensor,
    width: int,
    unit: bool,
    mask: Tensor | None,
    key_tags: Tensor | None,
    query_tags: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Distances and indices of the `width` nearest keys (scaled to length 1 if `unit`), in order."""
    (queries, depth), rows = points.shape, len(keys)
    threads = torch.get_num_threads()
    # A few queries cannot keep the threads busy, so the threads share out the keys instead.
    parts = threads if queries <= LANES * threads and rows > 100 * width * threads else 1
    block = min(BLOCK, math.ceil(queries * parts / threads / LANES) * LANES)
    tasks = math.ceil(queries / block) * parts
    panels = math.ceil(block / PANEL)
    distances = torch.empty(queries, parts, width, dtype=torch.float64)
    indices = torch.empty(queries, parts, width, dtype=torch.long)
    launch(
        _scan,
        tasks,
        points,
        keys,
        unit,
        _NO_MASK if mask is None else mask.contiguous(),
        _NO_TAGS if key_tags is None else key_tags.contiguous(),
        _NO_TAGS if query_tags is None else query_tags.contiguous(),
        block,
        distances,
        indices,
        torch.empty(tasks, panels, depth, PANEL, dtype=torch.float32),
        torch.empty(tasks, panels * PANEL, dtype=torch.float32),
        torch.empty(tasks, TILE, depth, dtype=torch.float32),
        torch.empty(tasks, TILE, dtype=torch.float32),
        np.empty((tasks, 3, max(depth, block, TILE))),
        np.empty((tasks, 32), np.int64),
        work=queries * width * 50 + max(queries, LANES) * rows * depth // LANES,
    )
    distances, indices = distances.flatten(1), indices.flatten(1)
    if parts > 1:
        distances, order = distances.topk(width, largest=False)
        indices = indices.gather(1, order)
    return distances, indices


class ScannedDistances(torch.autograd.Function):
    """Give scanned distances their gradient, at a cost that follows the rows found."""

    @staticmethod
    def forward(
        ctx: Any, points: Tensor, keys: Tensor, distances: Tensor, indices: Tensor, unit: bool
    ) -> Tensor:
        ctx.save_for_backward(points, keys, distances, indices)
        ctx.unit = unit
        return distances.view_as(distances)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        points, keys, distances, indices = ctx.saved_tensors
        to_keys = ctx.needs_input_grad[1]
        grad_points = torch.zeros_like(points)
        grad_keys = keys.new_zeros(keys.shape if to_keys else (0, 0))
        arrays = (points, keys, ctx.unit, distances, indices, grad.contiguous())
        # Queries share keys, so one thread alone writes the keys' gradient.
        work = 0 if to_keys else grad.numel() * points.shape[1] // 4
        launch(_pull, len(points), *arrays, grad_points, grad_keys, work=work)
        return grad_points, grad_keys if to_keys else None, None, None, None


@compiled
def _inverse_length(key: ndarray, unit: bool) -> float:
    if not unit:
        return 1.0
    total = 0.0
    for c in range(len(key)):
        total += np.float64(key[c]) ** 2
    return 1 / math.sqrt(total) if total > 0 else 0.0


@compiled
def _sink(squares: ndarray, rows: ndarray, size: int, square: float, row: int) -> None:
    """Replace the top of a max-heap."""
    slot = 0
    while 2 * slot + 1 < size:
        left = 2 * slot + 1
        child = left + np.int64(squares[min(left + 1, size - 1)] > squares[left])
        if squares[child] <= square:
            break
        squares[slot], rows[slot] = squares[child], rows[child]
        slot = child
    squares[slot], rows[slot] = square, row


@compiled
def _sort(squares: ndarray, rows: ndarray) -> None:
    """Turn a max-heap of squares into ascending distances."""
    for last in range(len(squares) - 1, -1, -1):
        top, top_row = squares[0], rows[0]
        _sink(squares, rows, last, squares[last], rows[last])
        squares[last], rows[last] = FAR if top == FAR * FAR else math.sqrt(top), top_row


@compiled
def _frame(points: ndarray, keys: ndarray, unit: bool, centre: ndarray) -> float:
    """A centre and a scale under which float32 loses little, whatever the data's own."""
    sample = range(0, len(keys), len(keys) // 16 + 1)
    centre[:] = 0
    for row in sample:
        share = _inverse_length(keys[row], unit) / len(sample)
        for c in range(len(centre)):
            centre[c] += keys[row, c] * share
    extent = 1e-100
    for q in range(len(points)):
        for c in range(len(centre)):
            extent = max(extent, abs(points[q, c] - centre[c]))
    factor = _inverse_length(keys[0], unit)
    for c in range(len(centre)):
        extent = max(extent, abs(keys[0, c] * factor - centre[c]))
    return 1 / extent


@compiled
def _scan(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    unit: bool,
    mask: ndarray,
    key_tags: ndarray,
    query_tags: ndarray,
    block: int,
    squares: ndarray,
    found: ndarray,
    all_panels: ndarray,
    all_limits: ndarray,
    all_tiles: ndarray,
    all_norms: ndarray,
    all_doubles: ndarray,
    all_marks: ndarray,
) -> None:
    depth, parts, width = points.shape[1], squares.shape[1], squares.shape[2]
    # |a|^2 + |b|^2 shrunk by this, less 2ab, is below |a - b|^2 after any rounding.
    shrink = 1 - (depth + 8) * 2.0**-22
    for task in range(start, stop):
        panels, limits, marks = all_panels[start], all_limits[start], all_marks[start]
        tile, norms, doubles = all_tiles[start], all_norms[start], all_doubles[start]
        centre, query_norms, factors = doubles[0, :depth], doubles[1], doubles[2]
        part, first = task % parts, task // parts * block
        count = min(block, len(points) - first)
        scale = _frame(points[first : first + count], keys, unit, centre)

        panels[:], tile[:], norms[:], limits[:] = 0, 0, 0, -np.inf
        for j in range(count):
            norm = 0.0
            for c in range(depth):
                value = (points[first + j, c] - centre[c]) * scale
                panels[j // PANEL, c, j % PANEL] = -2 * value
                norm += value * value
            query_norms[j], limits[j] = norm * shrink - 1e-30, np.inf
            squares[first + j, part], found[first + j, part] = FAR * FAR, 0

        # Tiles are visited in a scattered order, or sorted keys would all pass through the heap.
        tiles = (len(keys) + TILE - 1) // TILE
        stride = int(0.618 * tiles) + 1
        while math.gcd(stride, tiles) > 1:
            stride += 1
        for visit in range(part, tiles, parts):
            top = visit * stride % tiles * TILE
            height = min(TILE, len(keys) - top)
            for i in range(height):
                factors[i] = factor = _inverse_length(keys[top + i], unit)
                length = np.float32(0)
                for c in range(depth):
                    tile[i, c] = entry = np.float32((keys[top + i, c] * factor - centre[c]) * scale)
                    length += entry * entry
                norms[i] = length * shrink
            for left in range(0, count, PANEL):
                panel, limit = panels[left // PANEL], limits[left:]
                for i0 in range(0, height, ROWS):
                    if count - left <= LANES:
                        close = mark_close(panel, limit, tile[i0:], norms[i0:], marks, 1)
                    else:
                        close = mark_close(panel, limit, tile[i0:], norms[i0:], marks, VECTORS)
                    if not close:
                        continue
                    for i in range(i0, min(i0 + ROWS, height)):
                        bits, row, factor = marks[i - i0], top + i, factors[i]
                        while bits:
                            j = left + lowest_bit(bits)
                            bits &= bits - 1
                            q = first + j
                            if (
                                j >= count
                                or (len(mask) and not mask[min(q, len(mask) - 1), row])
                                or (len(key_tags) and key_tags[row] == query_tags[q])
                            ):
                                continue
                            square = 0.0
                            for c in range(depth):
                                square += (points[q, c] - keys[row, c] * factor) ** 2
                            if square < squares[q, part, 0]:
                                _sink(squares[q, part], found[q, part], width, square, row)
                                worst = squares[q, part, 0] * scale * scale
                                limits[j] = worst * (1 + 1e-6) - query_norms[j]

        for q in range(first, first + count):
            _sort(squares[q, part], found[q, part])


@compiled
def _pull(
    start: int,
    stop: int,
    points: ndarray,
    keys: ndarray,
    unit: bool,
    distances: ndarray,
    indices: ndarray,
    grad: ndarray,
    grad_points: ndarray,
    grad_keys: ndarray,
) -> None:
    for q in range(start, stop):
        for j in range(indices.shape[1]):
            distance, row = distances[q, j], indices[q, j]
            if distance == 0 or distance == FAR:
                continue
            pull, factor = grad[q, j] / distance, _inverse_length(keys[row], unit)
            for c in range(points.shape[1]):
                grad_points[q, c] += pull * (points[q, c] - keys[row, c] * factor)
            if len(grad_keys):
                # Scaling a key to length 1 removes the part of its gradient along itself.
                along = 1.0
                if unit:
                    along = 0.0
                    for c in range(points.shape[1]):
                        along += points[q, c] * keys[row, c] * factor
                for c in range(points.shape[1]):
                    toward = points[q, c] - keys[row, c] * factor * along
                    grad_keys[row, c] -= pull * factor * toward
