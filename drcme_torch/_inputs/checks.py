"""Checks of tensors, for the functions and the bank alike."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.elementwise import fixed

Labels = Tensor | Sequence[int]

# Between these sizes the squares of float64 distances neither vanish nor overflow.
SMALLEST, LARGEST = 1e-120, 1e90


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    """Require a dense, real tensor, on `device` if one is given."""
    if not isinstance(value, Tensor):
        raise ValueError(
            f"{name} must be a tensor, got {type(value).__name__}: use torch.as_tensor"
        )
    if value.dtype.is_complex or value.layout != torch.strided:
        raise ValueError(f"{name} must be dense and real, got {value.dtype}, {value.layout}")
    if device is not None and value.device != device:
        raise ValueError(
            f"{name} are on device {value.device} but the queries are on {device}: move one"
        )


def check_width(name: str, vectors: Any, width: int) -> None:
    """Require a tensor whose last dimension is a layer's `in_features`."""
    check_tensor(name, vectors)
    if vectors.shape[-1:] != (width,):
        raise ValueError(
            f"{name} must have width {width} (in_features), got shape {tuple(vectors.shape)}"
        )


def refuse(name: str, values: Tensor, bad: Tensor, rule: str) -> None:
    """Raise a `ValueError` that names the first of `values` that `bad` marks, if any."""
    if bad.any():
        index = torch.atleast_1d(bad).nonzero()[0].tolist()
        found = torch.atleast_1d(values)[tuple(index)].item()
        place = f"row {index[0]}" + (f" (index {tuple(index)})" if len(index) > 1 else "")
        raise ValueError(f"{name} must be {rule}, got {found} in {place}")


def all_finite(values: Tensor) -> bool:
    """Whether there is no NaN or infinity; one pass and no copy unless the sum overflows."""
    return (
        not values.is_floating_point()
        or math.isfinite(sum(values.tolist()) if _are_few(values) else fixed(values).sum())
        or bool(values.isfinite().all())
    )


def check_finite(name: str, values: Tensor) -> None:
    """Require no NaN or infinity."""
    if not all_finite(values):
        refuse(name, values, ~values.isfinite(), "finite")


def check_vectors(name: str, vectors: Tensor) -> None:
    """Require finite queries or keys, of a size at which distances can be measured."""
    check_finite(name, vectors)
    if vectors.dtype == torch.float64:
        sizes = torch.linalg.vector_norm(vectors.detach(), math.inf, dim=-1)
        outside = (sizes > LARGEST) | ((sizes < SMALLEST) & (sizes > 0))
        refuse(
            name, sizes, outside, f"0 or from {SMALLEST:g} to {LARGEST:g} in size (rescale them)"
        )


def check_nonnegative(name: str, values: Tensor, rounding: float = 0.0) -> None:
    """Require finite values of at least 0, or at most `rounding` below it."""
    values = _signed(fixed(values))
    least, most = map(float, values.aminmax()) if values.numel() else (0, 0)
    if not -rounding <= least <= most < math.inf:
        check_finite(name, values)
        refuse(name, values, values < -rounding, "at least 0")


def _signed(values: Tensor) -> Tensor:
    """Torch cannot compare most unsigned dtypes."""
    return values if values.dtype.is_signed else widened(values)


def are_classes(labels: Tensor, count: int) -> bool:
    """Whether these integers are all from 0 to `count` less 1."""
    if not labels.numel():
        return True
    values = (labels if _are_few(labels) else torch.stack(labels.aminmax())).tolist()
    return min(values) >= 0 and max(values) < count


def _are_few(values: Tensor) -> bool:
    """Such as a batch's targets. Python then checks them sooner than torch has begun."""
    return type(values) is Tensor and values.ndim == 1 and values.shape[0] <= 256


def check_targets(
    targets: Tensor, num_classes: int | None, bounds: Sequence[float] | None, name: str = "targets"
) -> None:
    """Require classes in range, or finite numbers within the bounds."""
    check_finite(name, targets)
    if num_classes is not None:
        if targets.is_floating_point():
            raise ValueError(f"{name} must be integer classes, got {targets.dtype}: use .long()")
        labels = targets.long()
        if not are_classes(labels, num_classes):
            rule = f"classes from 0 to {num_classes - 1} (num_classes={num_classes})"
            refuse(name, labels, (labels < 0) | (labels >= num_classes), rule)
    if bounds is not None:
        targets = _signed(targets)
        outside = (targets < bounds[0]) | (targets > bounds[1])
        if targets.dtype is torch.float64 and outside.any():  # They may have been float32 before.
            outside &= ~is_rounded_bound(targets, bounds, torch.float32)
        refuse(name, targets, outside, f"within bounds={tuple(bounds)}")


def is_rounded_bound(targets: Tensor, bounds: Sequence[float], dtype: torch.dtype) -> Tensor:
    """Which are what a clamp in that dtype gives. It can be a little outside the bounds."""
    ends = torch.tensor([*map(float, bounds)], dtype=torch.float64, device=targets.device)
    return torch.isin(targets, ends.to(dtype).to(targets.dtype))


def as_tags(ids: Any, groups: Any, queries: Tensor) -> tuple[str, Tensor | None]:
    """Whichever of the queries' ids and groups was given: its name, and its values."""
    if ids is not None and groups is not None:
        raise ValueError("got both ids and groups: give groups alone, as a row's group holds it")
    name, values = ("ids", ids) if groups is None else ("groups", groups)
    if values is None:
        return name, None
    return name, as_labels(name, values, queries.shape[:-1], queries.device)


def as_labels(name: str, values: Any, shape: Sequence[int] | None, device: torch.device) -> Tensor:
    """Ids or groups as int64, one for each row."""
    try:
        labels = torch.as_tensor(values, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be integers: {error}") from None
    if labels.numel() and (labels.is_floating_point() or labels.dtype == torch.bool):
        raise ValueError(f"{name} must be integers, got {labels.dtype}")
    if shape is not None and labels.shape != tuple(shape):
        raise ValueError(
            f"{name} must have shape {tuple(shape)}, one for each row, got {tuple(labels.shape)}"
        )
    return labels.long()


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float64 if any tensor is, else float32: half precision is never computed in."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def widened(values: Tensor) -> Tensor:
    """The same numbers as float32 or float64."""
    if values.dtype is torch.float32:
        return values
    wide_integers = values.itemsize >= 4 and not values.is_floating_point()
    dtype = torch.float64 if wide_integers else working_dtype(values)
    return values if values.dtype == dtype else values.to(dtype)


def as_rows(vectors: Tensor) -> Tensor:
    """(..., D) vectors as (B, D), in float32 or float64."""
    vectors = widened(vectors)
    return vectors if vectors.ndim == 2 else vectors.reshape(-1, vectors.shape[-1])
