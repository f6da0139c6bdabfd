"""A bank's index: what lets an exact search read less than all of its keys."""

import math
import threading
import weakref

import numpy as np
from numpy import ndarray
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._inputs.options import Options
from .._runtime.compiling import HAS_AVX2, HAS_VNNI
from .cpu.bank_codes import BankCodes
from .cpu.cells import cells_of
from .cpu.codes import MAX_WIDTH, Codes, frame_of
from .cpu.exclusions import NO_EXCLUSIONS, Exclusions
from .cpu.packing import MANHATTAN, METRICS
from .cpu.scan import NO_CELLS, Cells, scan
from .cpu.sift import sift
from .cpu.simd import LANES
from .distances import placed

# Narrower codes, with their 12 bytes of fields, would add more than half to the keys' memory.
MIN_WIDTH = 12
MIN_CODED_ROWS, MIN_CELLED_ROWS = 32, 20_000
# Codes are kept if a search measures no more than this share of the rows, beyond a few for each
# row that it wants.
MEASURED_SHARE, MEASURED_PER_ROW = 0.08, 4
PROBES = 8
# Without AVX2's byte products, codes save only reading, and serve only so many queries.
FEW_QUERIES = 64
# Without VNNI, codes save less than cells do from so many queries on. Codes are still much quicker
# than a build, so the cells wait this many times as long. Narrower keys have no room for both.
MANY_QUERIES, PATIENCE, WIDTH_FOR_BOTH = 256, 8, 24
# Cells are kept if they leave at most this share of the rows in play, or beside whole codes this.
USEFUL_SHARE, BESIDE_CODES = 0.5, 0.2
# Rows that were added later are always searched, until they are this share of the rows in cells.
LOOSE_SHARE = 0.25

_BY_ADDRESS: weakref.WeakValueDictionary[int, Index] = weakref.WeakValueDictionary()
_OF_LONE_KEYS = WeakTensorKeyDictionary()


class Index:
    """For a storage of keys that only grows at its end. It follows on demand, and is never stored.

    It has 8-bit codes where they tell the rows apart, and cells or short codes where those gain.
    One that is not `lasting` serves one search, and has no cells.
    """

    def __init__(self, storage: Tensor, lasting: bool = True) -> None:
        self._storage, self._lasting, self._lock = storage, lasting, threading.Lock()
        self._forget()
        if lasting and storage.is_cpu:
            _BY_ADDRESS[storage.untyped_storage().data_ptr()] = self

    def _forget(self) -> None:
        self._version = _version_of(self._storage)
        self._codes: dict[int, BankCodes | None] = {}
        # For each metric: the first of the rows that were grouped, their number, and their cells.
        self._cells: dict[int, tuple[int, int, Cells | None]] = {}
        self._queries = 0

    def describes(self, keys: Tensor) -> bool:
        """Whether these contiguous keys are a window of the storage."""
        storage = self._storage
        start, row = keys.data_ptr() - storage.data_ptr(), keys.shape[1] * keys.itemsize
        is_alike = keys.dtype == storage.dtype and keys.shape[1] == storage.shape[1]
        return is_alike and start % row == 0 and 0 <= start <= storage.nbytes - keys.nbytes

    def search(
        self, points: ndarray, keys: Tensor, wanted: int, options: Options, exclusions: Exclusions
    ) -> tuple[ndarray, ndarray]:
        """As `scan`. The keys are a window of the storage."""
        metric, array = METRICS.index(options.distance), keys.numpy()
        if metric == MANHATTAN:
            return scan(points, array, wanted, metric, exclusions)
        first = (keys.storage_offset() - self._storage.storage_offset()) // array.shape[1]
        with self._lock:
            if self._version != _version_of(self._storage):  # Someone wrote to the keys themselves.
                self._forget()
            suits_codes = HAS_AVX2 or len(points) <= FEW_QUERIES
            if suits_codes and metric not in self._codes:
                self._try_codes(keys, first, wanted, options)
            codes, cells = self._codes.get(metric) if suits_codes else None, NO_CELLS
            search = None
            if codes is None:
                cells = self._cells_for(keys, first, wanted, options, len(points))
            elif first >= codes.whole.first:
                # First, so that cells are judged against any short codes.
                search = codes.search_for(keys, first, wanted, options, len(points))
                # Once rows leave a full bank, its cells would not last.
                if not HAS_VNNI and len(points) >= MANY_QUERIES and first == codes.whole.first:
                    cells = self._cells_for(keys, first, wanted, options, len(points), codes)
                if cells is not NO_CELLS and array.shape[1] < WIDTH_FOR_BOTH:
                    self._codes[metric] = None
        if search is None or cells is not NO_CELLS:
            return scan(points, array, wanted, metric, exclusions, cells)
        return search(points, array, first, wanted, exclusions)

    def _try_codes(self, keys: Tensor, first: int, wanted: int, options: Options) -> None:
        rows, width = keys.shape
        if not (MIN_WIDTH <= width <= MAX_WIDTH and rows >= MIN_CODED_ROWS):
            return
        metric = METRICS.index(options.distance)
        codes = Codes(self._storage, first, metric, frame_of(keys, metric))
        codes.cover(self._storage, first + rows)
        probes = placed(keys[rows // PROBES // 2 :: rows // PROBES], options).contiguous().numpy()
        measured = sift(probes, keys.numpy(), first, wanted, NO_EXCLUSIONS, codes)[2].sum()
        allowed = MEASURED_SHARE * rows + MEASURED_PER_ROW * max(wanted, 2 * LANES)
        are_sharp = measured <= allowed * len(probes)
        self._codes[metric] = BankCodes(self._storage, codes) if are_sharp else None

    def _cells_for(
        self,
        keys: Tensor,
        first: int,
        wanted: int,
        options: Options,
        queries: int,
        rival: BankCodes | None = None,
    ) -> Cells:
        """They are built once the searches without them have cost as much as building would."""
        rows, metric = len(keys), METRICS.index(options.distance)
        start, grouped, cells = self._cells.get(metric, (first, 0, None))
        if start != first or not grouped <= rows <= grouped * (1 + LOOSE_SHARE):
            self._queries += max(queries, 2 * LANES)
            is_due = self._queries > (PATIENCE if rival else 1) * math.isqrt(rows)
            if not (self._lasting and rows >= MIN_CELLED_ROWS and is_due):
                return NO_CELLS
            most = BESIDE_CODES * rival.share_read if rival else USEFUL_SHARE
            grouped, cells, self._queries = rows, cells_of(keys, options, wanted, most), 0
            cells = cells and _with_room(cells, len(self._storage) - first)
            self._cells[metric] = first, grouped, cells
        if cells is None:
            return NO_CELLS
        if rows == grouped:
            return cells._replace(centres=cells.centres[:-1], radii=cells.radii[:-1])
        return cells._replace(starts=np.append(cells.starts, rows))


def index_of(keys: Tensor) -> Index:
    """For an operator, which takes tensors alone: the bank's own index, or one for these keys."""
    index = _BY_ADDRESS.get(keys.untyped_storage().data_ptr()) if keys.is_cpu else None
    if index is None or not index.describes(keys):
        index = _OF_LONE_KEYS.get(keys) or _OF_LONE_KEYS.setdefault(keys, Index(keys.detach()))
    return index


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _with_room(cells: Cells, size: int) -> Cells:
    """With a last cell for the rows still to come, which no search can rule out."""
    return cells._replace(
        rows=np.append(cells.rows, np.arange(len(cells.rows), size)),
        centres=np.concatenate([cells.centres, cells.centres[:1]]),
        radii=np.append(cells.radii, 1e120),
    )
