"""Kernels that combine the elements along an axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpu_runner.ops.sim import arrays
from hpu_runner.ops.sim.arrays import (
    BOOL,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    Array,
    Dtype,
    hollow,
    rounded,
    wide,
)
from hpu_runner.ops.sim.checks import refuse
from hpu_runner.ops.sim.kernels.dispatch import Arg, kernel, not_simulated
from hpu_runner.ops.sim.prices import Work


def _reduce(function: Callable[..., Array], x: Array, axes: Sequence[int], keep: bool) -> Array:
    if len(axes) > 1:
        refuse("it reduces one axis or all of them")
    return function(wide(x), axis=axes[0] if axes else None, keepdims=keep).astype(x.dtype)


@kernel("sum", (*FLOATS, I32, I64), Arg.DATA, Arg.INT_ARRAY, Arg.DTYPE, Arg.BOOL)
def total(x: Array, axes: Sequence[int], ignored_dtype: Dtype | None, keep: bool) -> Array:
    return _reduce(np.add.reduce, x, axes, keep)


@kernel("mean", FLOATS, Arg.DATA, Arg.INT_ARRAY, Arg.BOOL)
def mean(x: Array, axes: Sequence[int], keep: bool) -> Array:
    return _reduce(np.mean, x, axes, keep)


# Whether these two keep a NaN on the card is unknown. Losing it is the worse case.
@kernel("max", (*FLOATS, I32), Arg.DATA, Arg.INT_ARRAY, Arg.BOOL)
def largest(x: Array, axes: Sequence[int], keep: bool) -> Array:
    return _reduce(np.fmax.reduce, x, axes, keep)


@kernel("min", (*FLOATS, I32), Arg.DATA, Arg.INT_ARRAY, Arg.BOOL)
def smallest(x: Array, axes: Sequence[int], keep: bool) -> Array:
    return _reduce(np.fmin.reduce, x, axes, keep)


def comparable(x: Array) -> Array:
    """Where the card ranks a NaN is unknown. Here it comes last, and so goes unnoticed."""
    x = wide(x)
    if x.dtype != F32 or not np.isnan(x).any():
        return x
    return np.where(np.isnan(x), np.float32(-np.inf), x)


@kernel("argmax", (*FLOATS, I32, F64), Arg.DATA, Arg.SCALAR, Arg.BOOL, Arg.BOOL, Arg.DTYPE)
def argmax(x: Array, axis: float, keep: bool, flatten: bool, dtype: Dtype) -> Array:
    if flatten:
        refuse("without an axis it reads an empty tensor")
    indices: Array = comparable(x).argmax(int(axis), keepdims=keep).astype(dtype)
    return indices


def _dry_topk(x: Array, k: float, axis: int, *_: bool) -> tuple[Array, Array]:
    shape = [*x.shape]
    shape[axis] = int(k)
    return hollow(shape, x.dtype), hollow(shape, I32)


_TOPK = (Arg.DATA, Arg.SCALAR, Arg.INT, Arg.BOOL, Arg.BOOL)


@kernel("topk", (*FLOATS, I32), *_TOPK, outputs=2, dry=_dry_topk)
def topk(x: Array, k: float, axis: int, descending: bool, _: bool) -> tuple[Array, Array]:
    """The indices are int32, where the rest of Paddle gives int64."""
    if not 1 <= k <= x.shape[axis]:
        refuse(f"k is {k:.0f}, and the axis holds {x.shape[axis]}")
    order = arrays.ranking(comparable(x if descending else -x), axis).take(range(int(k)), axis)
    return np.take_along_axis(x, order, axis), order.astype(I32)


@kernel("cumsum", (*FLOATS, I32, I64), Arg.DATA, Arg.SCALAR, Arg.BOOL, Arg.BOOL, Arg.BOOL)
def cumsum(x: Array, axis: float, flatten: bool, exclusive: bool, reverse: bool) -> Array:
    if flatten or axis != x.ndim - 1 - axis:
        refuse(
            "it hands the axis number to Synapse, which counts from the other end, "
            "so only the middle axis is safe"
        )
    if exclusive or reverse:
        refuse("exclusive and reverse sums are not simulated")
    return wide(x).cumsum(int(axis)).astype(x.dtype)


@kernel("softmax", FLOATS, Arg.DATA, Arg.INT)
def softmax(x: Array, axis: int) -> Array:
    return arrays.softmax(wide(x), axis).astype(x.dtype)


def _multiplying(result: Array, x: Array, y: Array, transpose_x: bool, _: bool) -> Work:
    depth = x.shape[-2 if transpose_x else -1]
    return Work(flops=2 * result.size * depth, moved=x.nbytes + y.nbytes + result.nbytes)


@kernel("matmul", FLOATS, Arg.DATA, Arg.DATA, Arg.BOOL, Arg.BOOL, may_alias=True, work=_multiplying)
def matmul(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    if min(x.ndim, y.ndim) < 2 or y.ndim not in (2, x.ndim):
        refuse(f"it cannot multiply rank {x.ndim} by rank {y.ndim}")
    left = wide(x).swapaxes(-1, -2) if transpose_x else wide(x)
    if y.ndim == 2:
        return arrays.dot(left, y, transposed=transpose_y).astype(x.dtype)
    product: Array = left @ (wide(y).swapaxes(-1, -2) if transpose_y else wide(y))
    return product.astype(x.dtype)


_RMS_NORM = (
    *(Arg.DATA, Arg.OPTIONAL, Arg.OPTIONAL, Arg.DATA, Arg.OPTIONAL, Arg.FLOAT, Arg.INT),
    *(Arg.FLOAT, Arg.INT, Arg.FLOAT, Arg.FLOAT),
)


def _dry_rms_norm(x: Array, *arguments: Any) -> tuple[Array, Array | None, Array]:
    residual, first_axis = arguments[1], arguments[5]
    return x, residual, hollow(x.shape[:first_axis], x.dtype)


@kernel("fused_rms_norm_quant", FLOATS, *_RMS_NORM, outputs=3, may_alias=True, dry=_dry_rms_norm)
def rms_norm(
    x: Array,
    ignored_bias: Array | None,
    residual: Array | None,
    weight: Array,
    ignored_norm_bias: Array | None,
    epsilon: float,
    first_axis: int,
    *ignored_quantization: float,
) -> tuple[Array, Array | None, Array]:
    """-> the norm, x + residual if there is a residual, and a by-product that means nothing."""
    summed = wide(x) if residual is None else rounded(wide(x) + wide(residual), x.dtype)
    rows = summed.reshape(*x.shape[:first_axis], -1)
    normed = arrays.rms_norm(rows, weight, epsilon).astype(x.dtype).reshape(x.shape)
    by_product = np.full(rows.shape[:-1], np.nan, x.dtype)
    return normed, None if residual is None else summed.astype(x.dtype), by_product


not_simulated("prod argmin", FLOATS)
not_simulated("amax", (F32,))
not_simulated("all", (*FLOATS, I32, BOOL))
not_simulated("any", (BOOL,))
not_simulated("einsum", (*FLOATS, I32))
not_simulated("top_p_sampling", (F32,), inputs=4)
not_simulated("fused_rotary_position_embedding", FLOATS, inputs=6)
not_simulated("fused_dot_product_attention", FLOATS, inputs=6)
