"""In training, pass an overflow on to the output, so that a gradient scaler skips the step."""

import contextlib
import math
from dataclasses import replace

import torch
from torch import Tensor

from .._inputs.checks import all_finite
from .._inputs.options import Options
from .._inputs.request import Support
from .entry import run
from .readouts import Estimate


def estimate_or_nan(queries: Tensor, support: Support, options: Options) -> Tensor:
    """The estimate, and NaN where a query or a key is not finite."""
    keys = support.keys
    suspect = None if support.checked or support.mask is not None else keys
    if not support.sharded:  # There one rank's error would raise on all.
        with contextlib.suppress(ValueError):  # The call itself checks, so first try it.
            return run(queries, support, options, Estimate())
    bad_keys = suspect is not None and not all_finite(suspect)
    if all_finite(queries) and not bad_keys:
        return run(queries, support, options, Estimate())
    poison = (queries * torch.where(queries.isfinite(), 0, math.nan)).sum(-1)
    if bad_keys and keys is not None:
        poison = poison + (math.nan * keys).sum()
        support = replace(support, keys=keys.nan_to_num(0, 0, 0))
    options = replace(options, on_empty="nearest")
    estimate = run(queries.nan_to_num(0, 0, 0), support, options, Estimate())
    return estimate + poison.view(poison.shape + (1,) * (estimate.ndim - poison.ndim))
