"""What a row of a bank may hold."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._inputs import checks
from .._inputs.options import Options

COLUMNS = ("keys", "targets", "ids", "groups", "weights")

Rows = dict[str, Tensor]


@dataclass(frozen=True)
class Schema:
    """The widths of a layer's keys and targets, and the options that limit its targets."""

    width: int
    out_features: int | None
    has_prototypes: bool = False  # The bank's answers then have the shape of theirs.
    num_classes: int | None = None
    bounds: tuple[float, ...] | None = None

    def under(self, options: Options) -> Schema:
        """The same widths, with the limits of these options."""
        if self.out_features is not None:
            options.check_outputs(self.out_features)
            if options.num_classes is not None:
                raise ValueError("got both out_features and num_classes: give only one of them")
        bounds = None if options.bounds is None else tuple(options.bounds)
        return replace(self, num_classes=options.num_classes, bounds=bounds)

    def check_widths(self, name: str, vectors: Tensor | None, targets: Tensor) -> None:
        """Raise a `ValueError` unless vectors and their targets have the layer's widths."""
        checks.check_tensor("targets", targets)
        row_dims = 1
        if vectors is not None:
            checks.check_width(name, vectors, self.width)
            row_dims = vectors.ndim - 1
            if targets.shape[:row_dims] != vectors.shape[:-1]:
                raise ValueError(
                    f"targets must have one entry for each row of the {name} "
                    f"{tuple(vectors.shape)}, got shape {tuple(targets.shape)}"
                )
        outputs = self.out_features or 1
        shapes = [()] if self.num_classes else [(), (1,)] if outputs == 1 else [(outputs,)]
        if targets.shape[row_dims:] not in shapes:
            wanted = " or ".join(f"(N, {shape[0]})" if shape else "(N,)" for shape in shapes)
            raise ValueError(
                f"targets must have shape {wanted} for out_features={self.out_features} and "
                f"num_classes={self.num_classes}, got {tuple(targets.shape)}. Class labels "
                "need num_classes, and vectors need out_features"
            )

    def checked(self, given: dict[str, Any], device: torch.device) -> Rows:
        """Rows as they are stored: checked, detached, and on this device."""
        keys, targets = given["keys"], given["targets"]
        checks.check_tensor("keys", keys)
        self.check_widths("keys", keys, targets)
        if keys.ndim != 2:
            raise ValueError(f"keys must have shape (N, {self.width}), got {tuple(keys.shape)}")
        checks.check_vectors("keys", keys)
        checks.check_targets(targets, self.num_classes, self.bounds)
        targets = checks.widened(targets) if targets.is_floating_point() else targets.long()
        if given["targets"].dtype.itemsize < 4:
            targets = self.snapped(targets)
        if self.has_prototypes:
            targets = targets.reshape(len(keys), *[self.out_features] if self.out_features else [])
        rows = {"keys": checks.widened(keys), "targets": targets}
        for name in ("ids", "groups"):
            if given.get(name) is not None:
                rows[name] = checks.as_labels(name, given[name], (len(keys),), device)
        if (weights := given.get("weights")) is not None:
            checks.check_tensor("weights", weights)
            if weights.shape != (len(keys),):
                raise ValueError(
                    f"weights must have shape {(len(keys),)}, got {tuple(weights.shape)}"
                )
            checks.check_nonnegative("weights", weights)
            rows["weights"] = checks.widened(weights)
        return {name: column.detach().to(device).contiguous() for name, column in rows.items()}

    def snapped(self, targets: Tensor) -> Tensor:
        """Targets that were clamped in half precision go back within the bounds."""
        if self.bounds is not None and targets.is_floating_point():
            for dtype in torch.float16, torch.bfloat16:
                is_end = checks.is_rounded_bound(targets, self.bounds, dtype)
                targets = targets.clamp(*self.bounds).where(is_end, targets)
        return targets

    def flattened(self, batch: dict[str, Any], ignore_index: int) -> dict[str, Any]:
        """An encoded batch as rows: one for each token, and none for an ignored label.

        The tokens of a sequence share its id, so that id becomes their group.
        """
        keys, targets = batch["keys"], batch["targets"]
        checks.check_tensor("keys", keys)
        self.check_widths("keys", keys, targets)
        lead = keys.shape[:-1]
        rows = {"keys": keys, "targets": targets}
        for name in ("ids", "groups"):
            if batch.get(name) is not None:
                tags = checks.as_labels(name, batch[name], None, keys.device)
                if len(lead) > 1 and tags.shape == lead[:1]:
                    name, tags = "groups", tags.view(-1, *[1] * (len(lead) - 1)).expand(lead)
                rows[name] = checks.as_labels(name, tags, lead, keys.device)
        rows = {name: c.reshape(lead.numel(), *c.shape[len(lead) :]) for name, c in rows.items()}
        if self.num_classes is None:
            return rows
        kept = rows["targets"].long() != ignore_index
        return {name: column[kept.to(column.device)] for name, column in rows.items()}


def check_alike(new: Rows, old: Rows) -> None:
    """Require the same columns, with the same shapes."""
    for name in sorted(new.keys() ^ old.keys()):
        have = "have" if name in old else "have no"
        raise ValueError(f"the bank's rows {have} {name}: give {name} for all rows or for none")
    if new["targets"].shape[1:] != old["targets"].shape[1:]:
        raise ValueError(
            f"targets must be shaped like the bank's {tuple(old['targets'].shape)}, got "
            f"{tuple(new['targets'].shape)}"
        )


def check_unique(rows: Rows, taken: Any = ()) -> None:
    """Require ids, if there are any, that differ from each other and from those `taken`."""
    seen = set()
    for row, id_ in enumerate(rows["ids"].tolist() if "ids" in rows else ()):
        if id_ in taken or id_ in seen:
            raise ValueError(
                f"ids must be unique, got {id_} again in row {row}: use update to change a "
                "row, and groups for rows that belong together"
            )
        seen.add(id_)
