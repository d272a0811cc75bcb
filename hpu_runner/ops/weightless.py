"""An array with a shape and a dtype and no values, for a model that is priced and never run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_NO_BYTES = np.dtype([])  # NumPy works out the shapes of such arrays, and stores nothing
_MOST_READ = 1 << 20  # values; a table up to this size may be read, and is all zeros


class Weightless:
    """Stands in for a NumPy array while weights are packed. Reading a large one is an error.

    To pack into a new array, make that with `np.zeros(..., like=weights)`.
    """

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @property
    def T(self) -> Weightless:
        return Weightless(self.shape[::-1], self.dtype)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Weightless:
        return Weightless(self.shape, dtype)

    def view(self, dtype: DTypeLike) -> Weightless:
        row_bytes = self.shape[-1] * self.dtype.itemsize
        return Weightless((*self.shape[:-1], row_bytes // np.dtype(dtype).itemsize), dtype)

    def reshape(self, *shape: Any) -> Weightless:
        return Weightless(self._outline().reshape(*shape).shape, self.dtype)

    def transpose(self, *axes: Any) -> Weightless:
        return Weightless(self._outline().transpose(*axes).shape, self.dtype)

    def tobytes(self) -> bytes:
        return np.asarray(self).tobytes()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Weightless:
        return Weightless(self._outline()[index].shape, self.dtype)

    def __setitem__(self, index: Any, values: object) -> None:
        pass

    def __mul__(self, factor: object) -> Weightless:
        return self

    __rmul__ = __truediv__ = __mul__

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self.size > _MOST_READ:
            raise TypeError(f"weights of shape {list(self.shape)} were read, but have no values")
        return np.zeros(self.shape, self.dtype if dtype is None else dtype)

    def __array_function__(
        self, function: Callable[..., Any], types: object, given: Any, named: dict[str, Any]
    ) -> Any:
        if function not in _FUNCTIONS:
            return NotImplemented
        return _FUNCTIONS[function](*given, **named)

    def _outline(self) -> NDArray[Any]:
        return np.empty(self.shape, _NO_BYTES)


def _concatenate(parts: Sequence[Weightless], axis: int = 0) -> Weightless:
    shape = [*parts[0].shape]
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Weightless(shape, parts[0].dtype)


def _stack(parts: Sequence[Weightless], axis: int = 0) -> Weightless:
    shape = [*parts[0].shape]
    shape.insert(axis % (len(shape) + 1), len(parts))
    return Weightless(shape, parts[0].dtype)


def _pad(x: Weightless, widths: Sequence[tuple[int, int]]) -> Weightless:
    return Weightless([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)], x.dtype)


_FUNCTIONS: dict[Any, Callable[..., Weightless]] = {
    np.zeros: Weightless,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.pad: _pad,
}
