"""The card's memory as NumPy arrays, and arithmetic in the card's precision."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Dtype = np.dtype[Any]

BOOL, U8, I8, I16, I32, I64 = map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64"))
F16, F32, F64 = map(np.dtype, ("float16", "float32", "float64"))
BF16: Dtype = np.dtype(ml_dtypes.bfloat16)
# The card's FP8 stops at 240. Paddle names it float8_e4m3fn, whose bits agree up to there.
F8: Dtype = np.dtype(ml_dtypes.float8_e4m3)
FLOATS = (F32, F16, BF16)
EVERY_DTYPE = (*FLOATS, BOOL, U8, I8, I16, I32, I64)  # of those that the card computes in

# One buffer over all addresses makes a view cost a single call.
_FIRST_ADDRESS = 4096
_MEMORY: Any = (ctypes.c_char * 2**56).from_address(_FIRST_ADDRESS)
_F8_VALUES = np.arange(256, dtype=U8).view(F8).astype(F32)
_CACHED_ELEMENTS = 1 << 17  # as float32, these fit a core's cache


def view(
    address: int, shape: Sequence[int], dtype: Dtype, strides: Sequence[int] | None = None
) -> Array:
    """The memory at `address`, with no copy for the plugin to count. `strides` are in bytes."""
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _MEMORY, address - _FIRST_ADDRESS, strides)


def hollow(shape: Sequence[int], dtype: Dtype) -> Array:
    """Zeros that take no memory: what a dry card knows of a result."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def wide(x: Array) -> Array:
    """Narrow floats as float32; anything else as it is."""
    if x.dtype == F8:
        return _F8_VALUES.take(x.view(U8))
    return x.astype(F32) if x.dtype in (BF16, F16) else x


def rounded(x: Array, dtype: Dtype) -> Array:
    """float32 values that have passed through a tensor of `dtype`."""
    return x.astype(dtype).astype(F32)


def dot(x: Array, weight: Array, *, transposed: bool = False) -> Array:
    """float32 [..., K] times a matrix of any float dtype, [K, N] or transposed, in float32."""
    rows = max(1, _CACHED_ELEMENTS // max(1, weight.shape[1]))
    result: Array
    if len(weight) <= rows or x.size > 32 * x.shape[-1]:
        result = x @ (wide(weight).T if transposed else wide(weight))
        return result
    # With few tokens the time goes into widening the weights, which is quickest a piece at a time.
    pieces = [slice(start, start + rows) for start in range(0, len(weight), rows)]
    if transposed:
        return np.concatenate([x @ wide(weight[piece]).T for piece in pieces], axis=-1)
    result = np.zeros((*x.shape[:-1], weight.shape[1]), F32)
    for piece in pieces:
        result += x[..., piece] @ wide(weight[piece])
    return result


def softmax(x: Array, axis: int = -1) -> Array:
    weights: Array = x - x.max(axis, keepdims=True)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis, keepdims=True)
    return weights


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def silu(x: Array) -> Array:
    result: Array = x * sigmoid(x)
    return result


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    mean_square = np.square(x).sum(-1, keepdims=True) / np.float32(x.shape[-1])
    result: Array = x / np.sqrt(mean_square + np.float32(epsilon)) * wide(weight)
    return result


def ranking(x: Array, axis: int) -> Array:
    """Indices from the largest value down. The card leaves ties unordered, so here the last of
    equals comes first: code that counts on the usual order then gives a wrong result."""
    return np.flip(np.argsort(x, axis, kind="stable"), axis)
