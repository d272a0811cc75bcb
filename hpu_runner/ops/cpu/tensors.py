"""Paddle tensors and NumPy arrays over the same memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from hpu_runner.ops.host_tensor import host_tensor

_CACHE_LINE = 64


def empty(shape: tuple[int, ...], dtype: type[np.float32 | np.int32] = np.float32) -> NDArray[Any]:
    """An array that starts on a cache line."""
    size = math.prod(shape)
    spacious = np.empty(size + _CACHE_LINE // 4, dtype)
    start = -spacious.ctypes.data % _CACHE_LINE // 4
    return spacious[start : start + size].reshape(shape)


def wrap(array: NDArray[Any]) -> Tensor:
    tensor = host_tensor(array)
    tensor._array = array  # asking Paddle for it again would take longer than many a kernel
    return tensor


def view(tensor: Tensor) -> NDArray[Any]:
    array: NDArray[Any] | None = getattr(tensor, "_array", None)
    if array is None:  # with NumPy 1 or Paddle 3.2 it arrives read-only, and is copied
        return np.require(np.from_dlpack(tensor.contiguous()), requirements="W")
    return array


class Results:
    """One op's results. They last only until the next upload, so each step reuses the last."""

    def __init__(self, dtype: type[np.float32 | np.int32] = np.float32) -> None:
        self._dtype = dtype
        self._step = -1
        self._shape: tuple[int, ...] | None = None
        self._tensor: Tensor

    def take(self, shape: tuple[int, ...], step: int) -> Tensor:
        if step == self._step or shape != self._shape:
            self._tensor = wrap(empty(shape, self._dtype))
        self._step, self._shape = step, shape
        return self._tensor
