"""The search on an NVIDIA GPU, in Triton kernels."""

import functools
from importlib import import_module
from subprocess import CalledProcessError
from typing import Any

import torch
from torch import Tensor

# A program sorts by counting, and the bounds' margin grows with the width.
MOST_WANTED, MOST_WIDTH = 512, 2**14
MOST_KEYS = 2**30  # They are counted in 32 bits.


def serves(points: Tensor, keys: Tensor, distance: object, wanted: int) -> bool:
    """Whether the kernels can find so many rows for these queries."""
    return (
        distance in ("euclidean", "cosine")
        and wanted <= MOST_WANTED
        and points.shape[-1] <= MOST_WIDTH
        and keys.shape[-2] <= MOST_KEYS
        and runs_triton(points.device)
    )


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """PyTorch brings Triton on Linux. It needs a C compiler, and for bfloat16 Ampere or later."""
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device) < (8,)
    ):
        return False
    try:
        import_module("triton").runtime.driver.active.get_current_target()
    except ImportError, RuntimeError, OSError, AssertionError, CalledProcessError:
        return False
    return True


@functools.cache
def kernels() -> Any:
    """The module that launches them. It imports Triton, which a build for the CPU lacks."""
    return import_module(".launches", __name__)
