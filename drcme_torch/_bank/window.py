"""One column of a table: a window of rows that slides along its storage."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.pages import new_zeros

GROWTH = 1.5
# Even a storage that was filled at once has this share to spare, for the rows that edits bring.
LEAST_ROOM = 1 / 64


def dtype_for_both(old: Tensor, new: Tensor) -> torch.dtype:
    """Where torch would choose float32, large integers need float64."""
    dtype = torch.promote_types(old.dtype, new.dtype)
    whole = (rows for rows in (old, new) if dtype is torch.float32 and rows.dtype is torch.int64)
    return torch.float64 if any((rows.float().long() != rows).any() for rows in whole) else dtype


class Window(NamedTuple):
    """A row is never overwritten, so what a forward pass has read is there for its backward."""

    storage: Tensor
    start: int
    stop: int

    @classmethod
    def over(cls, rows: Tensor) -> Window:
        """These very rows, with no room."""
        return cls(rows, 0, len(rows))

    @classmethod
    def of(
        cls,
        rows: Tensor,
        picks: Tensor | None = None,
        size: int = 0,
        dtype: torch.dtype | None = None,
    ) -> Window:
        """A copy of the rows, or of those picked, in a storage of at least this size."""
        count, rows = len(rows if picks is None else picks), rows.to(dtype or rows.dtype)
        # Zeros, since whoever saves a view saves its storage.
        storage = new_zeros(rows, (max(size, int(count * (1 + LEAST_ROOM))), *rows.shape[1:]))
        if picks is None:
            storage[:count] = rows
        else:
            torch.index_select(rows, 0, picks, out=storage[:count])
        return cls(storage, 0, count)

    @property
    def rows(self) -> Tensor:
        return self.storage[self.start : self.stop]

    def has_room_for(self, new: Tensor) -> bool:
        is_as_precise = dtype_for_both(self.storage, new) == self.storage.dtype
        return is_as_precise and self.stop + len(new) <= len(self.storage)

    def extended(self, new: Tensor, leaving: int = 0) -> Window:
        """With the new rows after the others, and without the first `leaving`."""
        window = self._replace(start=self.start + leaving)
        if not self.has_room_for(new):
            kept, dtype = window.rows, dtype_for_both(self.storage, new)
            size = max(int((len(kept) + len(new)) * (1 + LEAST_ROOM)), int(GROWTH * len(kept)))
            window = Window.of(kept, size=size, dtype=dtype)
        # Through `.data`, or autograd would think that the rows it has saved were changed.
        window.storage.data[window.stop : window.stop + len(new)] = new
        return window._replace(stop=window.stop + len(new))
