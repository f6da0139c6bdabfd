"""What kernels work on: NumPy arrays, whose small operations cost less, or on a GPU tensors."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .elementwise import fixed

Array = Any


def on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def as_array(tensor: Tensor) -> Array:
    """The same numbers, with no gradient."""
    return fixed(tensor).numpy() if on_host(tensor) else fixed(tensor)


def as_tensor(array: Array) -> Tensor:
    return torch.from_numpy(array) if type(array) is ndarray else array


def library_of(array: Array) -> Any:
    """For the functions that NumPy and torch have in common."""
    return np if type(array) is ndarray else torch


def empty(like: Array, shape: tuple[int, ...], dtype: torch.dtype = torch.float64) -> Array:
    if type(like) is ndarray:
        return np.empty(shape, np.float32 if dtype is torch.float32 else np.float64)
    return like.new_empty(shape, dtype=dtype)
