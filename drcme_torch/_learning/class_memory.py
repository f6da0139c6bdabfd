"""The latest row of each class, for training batches in which most classes have one row."""

import torch
from torch import Tensor

# A batch meets its own classes and the most recent others, up to this many.
RECALLED_CLASSES = 1024


class ClassMemory:
    """One point and one tag for each class: as much memory as a linear head's weights."""

    def __init__(self, num_classes: int, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.points = like.new_zeros(num_classes, like.shape[1])
            self.tags = like.new_zeros(num_classes, dtype=torch.long)
            self.seen_at = torch.zeros_like(self.tags)  # 0: never
        self.step = 0

    def suits(self, points: Tensor) -> bool:
        return (points.device, points.dtype) == (self.points.device, self.points.dtype)

    def exchange(
        self, points: Tensor, classes: Tensor, tags: Tensor | None, follow_drift: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Recall rows for a batch, then remember the batch in their place.

        Returns the (M, D) points, their classes, and a (B, M) mask that hides each row's own copy.

        With `follow_drift`, points are kept relative to their batch's centre and size. Otherwise an
        encoder lowers its loss by moving all its outputs away from the remembered ones.
        """
        tags = _fingerprints(points) if tags is None else tags
        centre, size = _frame(points) if follow_drift else (0.0, 1.0)
        self.step += 1
        recency = self.seen_at.index_put((classes,), self.seen_at[classes].sign() * self.step)
        recency, recalled = recency.topk(min(max(RECALLED_CLASSES, len(classes)), len(recency)))
        recalled = recalled[recency > 0]
        rows = self.points[recalled] * size + centre, recalled, tags[:, None] != self.tags[recalled]

        first_of_class = (classes[:, None] == classes).int().argmax(1)
        self.points[classes] = ((points - centre) / size).detach()[first_of_class]
        self.tags[classes] = tags[first_of_class]
        self.seen_at[classes] = self.step
        return rows


def _frame(points: Tensor) -> tuple[Tensor, Tensor]:
    centre = points.mean(0)
    return centre, (points - centre).square().mean().clamp_min(torch.finfo().tiny).sqrt()


def _fingerprints(points: Tensor) -> Tensor:
    """Tags for rows without ids: equal points get equal tags."""
    mixture = torch.arange(2, points.shape[1] + 2, device=points.device).double().log()
    return (points.detach() * mixture).sum(1).view(torch.long)
