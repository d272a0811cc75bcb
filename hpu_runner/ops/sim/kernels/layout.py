"""Kernels that make tensors, or lay them out anew."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpu_runner.ops.sim.arrays import (
    BF16,
    BOOL,
    EVERY_DTYPE,
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    I64,
    U8,
    Array,
    Dtype,
)
from hpu_runner.ops.sim.checks import refuse
from hpu_runner.ops.sim.kernels.dispatch import Arg, kernel, not_simulated


@kernel("full", EVERY_DTYPE, Arg.INT_ARRAY, Arg.SCALAR, Arg.DTYPE)
def full(shape: Sequence[int], value: float, dtype: Dtype) -> Array:
    if dtype == I64 and not -(2**31) <= value < 2**31:
        refuse(f"it fills int64 from 32 bits, which cannot hold {value:.0f}")
    return np.broadcast_to(np.array(value).astype(dtype), shape)


@kernel("full_like", EVERY_DTYPE, Arg.OTHER, Arg.SCALAR, Arg.DTYPE)
def full_like(x: Array, value: float, dtype: Dtype | None) -> Array:
    return full(x.shape, value, x.dtype if dtype is None else dtype)


@kernel("contiguous", EVERY_DTYPE, Arg.VIEW)
def contiguous(x: Array) -> Array:
    return x


@kernel("assign", (*FLOATS, F64, I32, BOOL), Arg.DATA)
def assign(x: Array) -> Array:
    return x


@kernel("transpose", (*FLOATS, I8, U8, I32), Arg.DATA, Arg.INT_VECTOR)
def transpose(x: Array, axes: Sequence[int]) -> Array:
    return x.transpose(axes)


@kernel("expand", (*FLOATS, F64, I32, I64, BOOL), Arg.DATA, Arg.INT_ARRAY)
def expand(x: Array, shape: Sequence[int]) -> Array:
    kept = (1,) * (len(shape) - x.ndim) + x.shape
    return np.broadcast_to(
        x, [old if new < 0 else new for old, new in zip(kept, shape, strict=True)]
    )


@kernel("concat", (*FLOATS, I64), Arg.LIST, Arg.SCALAR)
def concat(parts: Sequence[Array], axis: float) -> Array:
    return np.concatenate(parts, int(axis))


@kernel("stack", (*FLOATS, I64), Arg.LIST, Arg.INT)
def stack(parts: Sequence[Array], axis: int) -> Array:
    # The vendor concatenates along one of the inputs' own axes, and then reshapes.
    if not 0 <= axis < parts[0].ndim:
        refuse("it can stack only in front of an axis, counted from the first")
    return np.stack(parts, axis)


# The first three have views, which Paddle prefers. The keys of slice, strided_copy and tile
# take in uninitialised bytes, so on a card they may compile again at any call.
not_simulated("slice", FLOATS)
not_simulated("squeeze", (*FLOATS, I32, I64))
not_simulated("unsqueeze", (*FLOATS, I8, I32, I64, BOOL))
not_simulated("strided_copy", EVERY_DTYPE)
not_simulated("tile", (*FLOATS, F64, I32, I64, BOOL))
not_simulated("split set_value", FLOATS)
not_simulated("set_value_with_tensor", (*FLOATS, I32, I64), inputs=2)
not_simulated("tril triu", (F32, BF16, BOOL))
not_simulated("one_hot", (I32, I64))
not_simulated("arange arange_tensor", (*FLOATS, I32, I64), inputs=3)
not_simulated("uniform", (*FLOATS, I32), inputs=0)
not_simulated("gaussian", FLOATS, inputs=0)
