"""The rows of the last few training steps, which join a small batch of real targets as peers."""

import torch
from torch import Tensor

from .._bank.rows import Rows

# A batch is filled up to this many rows.
MEMORY_ROWS = 256


class Memory:
    """It moves on only when the optimiser has, so between two steps a batch keeps its loss."""

    def __init__(self) -> None:
        self._earlier: Rows = {}
        self._latest: Rows = {}
        self._step: float | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty: a row that is removed from the bank must be in no later file."""
        return Memory, ()

    def extended(
        self, points: Tensor, targets: Tensor, tags: Tensor | None, parameter: Tensor
    ) -> Rows | None:
        """The batch and then the rows from before `parameter` last changed, if they would help."""
        step = float(parameter.detach().sum())
        if step != self._step:
            self._earlier, self._step = self._latest, step
        batch = {"keys": points, "targets": targets.reshape(len(targets), -1)}
        batch |= {} if tags is None else {"tags": tags}
        rows, is_wanted = batch, False
        if self._earlier.keys() == batch.keys():
            earlier = {name: self._earlier[name].to(batch[name]) for name in batch}
            repeats = _repeats(earlier, batch)
            kept = (~repeats.any(1)).nonzero()[:, 0]
            rows = {n: torch.cat([batch[n], earlier[n][kept]])[:MEMORY_ROWS] for n in batch}
            # Else the memory holds most of the table, which the encoder would learn by heart.
            is_wanted = 2 * int(repeats.any(0).sum()) < len(points)
        self._latest = {name: column.detach().clone() for name, column in rows.items()}
        distinct = {"tags": torch.arange(len(rows["keys"]), device=points.device)}
        return distinct | rows if is_wanted else None


def of_the_batch(losses: Tensor, count: int) -> Tensor:
    """The first `count` losses, which also carry the gradient of the later ones.

    A row of the batch learns both from being judged and from judging others, as in a large batch.
    With the first half alone, even fresh earlier rows make the embedding worse.
    """
    earlier = losses[count:].sum() / count
    return losses[:count] + (earlier - earlier.detach())


def _repeats(earlier: Rows, batch: Rows) -> Tensor:
    """(M, B): the pairs that may be one row. A row that is judged by its own copy always passes.

    They have one tag, or a target that no other earlier row has, or one target and are nearest.
    """
    is_equal = (earlier["targets"][:, None] == batch["targets"]).all(2)
    distances = torch.cdist(earlier["keys"], batch["keys"].detach())
    repeats = is_equal & ((is_equal.sum(0) == 1) | (distances == distances.amin(0)))
    return repeats | (earlier["tags"][:, None] == batch["tags"]) if "tags" in batch else repeats
