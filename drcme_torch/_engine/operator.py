"""The estimate as one custom operator, which `torch.compile` and `torch.export` see whole.

How far the search widens depends on the data, so the steps inside cannot be traced. Saved
programs call the operator by its schema, so that must never change.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._inputs.checks import working_dtype
from .._inputs.options import NUMBERS, Options
from .._inputs.request import Support
from .._search.index import index_of
from .entry import run
from .readouts import Estimate

_SUPPORT = ("keys", "targets", "weights", "mask", "key_tags", "query_tags", "key_rows")


def estimate(queries: Tensor, support: Support, options: Options) -> Tensor:
    """The estimate: directly, or through the operator while a compiler traces."""
    if not torch.compiler.is_compiling():
        return _direct(queries, support, options)
    if support.sharded or callable(options.distance) or options.loss_fn is not None:
        return _direct(queries, support, options)  # An operator takes no callable.
    inputs = {"queries": queries}
    for name in _SUPPORT:
        inputs[name] = getattr(support, name)
    for name in NUMBERS:
        value = getattr(options, name)
        is_ready = value is None or isinstance(value, Tensor)
        inputs[name] = value if is_ready else torch.full((), value, dtype=torch.float64)
    given = [name for name in inputs if inputs[name] is not None]
    return _estimate(
        [inputs[name] for name in given],
        " ".join(given),
        support.checked,
        options.num_classes,
        list(options.levels) or None,
        bool(options.level_shape),
        None if options.bounds is None else [float(bound) for bound in options.bounds],
        options.norm == math.inf,
        f"{options.distance} {options.backend} {options.on_empty} "
        f"decay={float(options.power)} balanced={int(options.balanced)}",
    )


def _direct(queries: Tensor, support: Support, options: Options) -> Tensor:
    return run(queries, support, options, Estimate())


def _indexed(queries: Tensor, support: Support, options: Options) -> Tensor:
    if support.checked and support.keys is not None and support.keys.is_contiguous():
        support = replace(support, index=index_of(support.keys))
    return _direct(queries, support, options)


def untraced(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, outside any compiled graph. As a decorator this would import the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def _unpacked(
    tensors: list[Tensor],
    names: str,
    checked: bool,
    num_classes: int | None,
    levels: list[float] | None,
    many_levels: bool,
    bounds: list[float] | None,
    box: bool,
    choices: str,
) -> tuple[Tensor, Support, Options]:
    inputs: dict[str, Any] = dict(zip(names.split(), tensors, strict=True))
    distance, backend, on_empty, *pairs = choices.split()
    extras = dict(pair.split("=") for pair in pairs)
    options = Options(
        **{name: inputs[name] for name in NUMBERS if name in inputs},
        decay=float(extras["decay"]) if "decay" in extras else None,
        num_classes=num_classes,
        balanced=extras.get("balanced") == "1",
        quantile=levels if many_levels or not levels else levels[0],
        bounds=bounds,
        norm=math.inf if box else 2,
        distance=distance,
        backend=backend,
        on_empty=on_empty,
    )
    rows: dict[str, Any] = {name: inputs.get(name) for name in _SUPPORT}
    return inputs["queries"], Support(**rows, checked=checked), options


# Torch asks which module defines an operator, and `inspect` would search every one that is loaded.
inspect.modulesbyfile[__file__] = __name__
# The search waits for its results on the host, which a CUDA graph cannot record.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_SETTINGS = (
    "str names, bool checked, int? num_classes, float[]? levels, bool many_levels, "
    "float[]? bounds, bool box, str choices"
)


@torch.library.custom_op(
    "drcme::estimate",
    mutates_args=(),
    tags=_TAGS,
    schema=f"(Tensor[] tensors, {_SETTINGS}) -> Tensor",
)
def _estimate(tensors: list[Tensor], *settings: Any) -> Tensor:
    with torch.no_grad():
        return _indexed(*_unpacked(tensors, *settings)).contiguous()


@_estimate.register_fake
def _estimate_shape(tensors: list[Tensor], *settings: Any) -> Tensor:
    queries, support, options = _unpacked(tensors, *settings)
    row_dims = 1 if support.keys is None else support.keys.ndim - 1
    trailing = options.estimate_shape(support.targets.shape[row_dims:])
    dtype = working_dtype(queries, support.keys, support.targets)
    return queries.new_empty((*queries.shape[:-1], *trailing), dtype=dtype)


@torch.library.custom_op(
    "drcme::estimate_backward",
    mutates_args=(),
    tags=_TAGS,
    schema=f"(Tensor grad, int[] wanted, Tensor[] tensors, {_SETTINGS}) -> Tensor[]",
)
def _gradients(grad: Tensor, wanted: list[int], tensors: list[Tensor], *settings: Any) -> Any:
    # Autograd is off inside an operator; leaving inference mode turns it on again.
    with torch.inference_mode(False), torch.enable_grad():
        tensors = [t.detach().requires_grad_(i in wanted) for i, t in enumerate(tensors)]
        leaves = [tensors[i] for i in wanted]
        result = _indexed(*_unpacked(tensors, *settings))
        if not result.requires_grad:
            return _gradient_shapes(grad, wanted, tensors)
        grads = torch.autograd.grad(result, leaves, grad, materialize_grads=True)
    return [gradient.contiguous() for gradient in grads]


@_gradients.register_fake
def _gradient_shapes(grad: Tensor, wanted: list[int], tensors: list[Tensor], *_: Any) -> Any:
    return [tensors[i].new_zeros(tensors[i].shape) for i in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.settings = inputs[1:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad[0]
    wanted = [i for i, need in enumerate(needs) if need]
    grads = iter(_gradients(grad, wanted, list(ctx.saved_tensors), *ctx.settings))
    return [next(grads) if need else None for need in needs], *[None] * len(ctx.settings)


_estimate.register_autograd(_backward, setup_context=_save)
