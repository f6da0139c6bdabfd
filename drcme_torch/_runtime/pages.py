"""Memory for the arrays that a search reads."""

import math

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import DTypeLike
from torch import Tensor

ALIGNMENT = 64  # A cache line, and the widest vector.


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> ndarray:
    """Aligned. Unlike torch, NumPy asks for huge pages, whose addresses are quicker to look up."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def new_zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As `like.new_zeros`."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    return torch.from_numpy(zeros(shape, like.new_empty(0).numpy().dtype))
