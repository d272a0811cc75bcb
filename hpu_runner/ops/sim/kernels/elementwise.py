"""Kernels that work element by element."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hpu_runner.ops.sim.arrays import (
    BF16,
    BOOL,
    EVERY_DTYPE,
    F8,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    U8,
    Array,
    Dtype,
    sigmoid,
    silu,
    wide,
)
from hpu_runner.ops.sim.checks import refuse
from hpu_runner.ops.sim.kernels.dispatch import Arg, kernel, not_simulated

Function = Callable[..., Array]


def _operand(x: Array) -> Array:
    """The card multiplies and orders int64 in 32 bits."""
    return x.astype(I32) if x.dtype == I64 else wide(x)


def _register(
    functions: dict[str, Function],
    dtypes: Sequence[Dtype],
    operands: int,
    *,
    gives: Dtype | None = None,
    operand: Function = _operand,
    may_alias: bool = False,
) -> None:
    for name, function in functions.items():

        def compute(*arrays: Array, function: Function = function) -> Array:
            dtype = arrays[0].dtype if gives is None else gives
            return function(*map(operand, arrays)).astype(dtype, copy=False)

        kernel(name, dtypes, *[Arg.DATA] * operands, may_alias=may_alias)(compute)


# Whether the card's maximum and minimum keep a NaN is unknown. Losing it is the worse case.
_register(
    {"add": np.add, "subtract": np.subtract, "divide": np.divide}
    | {"maximum": np.fmax, "minimum": np.fmin},
    (*FLOATS, I32),
    2,
    may_alias=True,
)
_register({"multiply": np.multiply}, EVERY_DTYPE, 2)

_COMPARABLE = (F32, BF16, U8, I32, I64, BOOL)
_register({"equal": np.equal}, (*_COMPARABLE, I16), 2, gives=BOOL, operand=wide)
_register({"not_equal": np.not_equal}, _COMPARABLE, 2, gives=BOOL, operand=wide)
_register(
    {"less_than": np.less, "less_equal": np.less_equal}
    | {"greater_than": np.greater, "greater_equal": np.greater_equal},
    _COMPARABLE,
    2,
    gives=BOOL,
)
_register(
    {"logical_and": np.logical_and, "logical_or": np.logical_or, "logical_xor": np.logical_xor},
    (*FLOATS, I8, U8, BOOL),
    2,
    gives=BOOL,
)
_register({"logical_not": np.logical_not}, (F16, I8, U8, BOOL), 1, gives=BOOL)
_register(
    {"bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "bitwise_xor": np.bitwise_xor},
    (I16, I32, BOOL),
    2,
)
_register({"bitwise_not": np.invert}, (I16, I32, BOOL), 1)

_register(
    {
        name: getattr(np, name)
        for name in ("exp", "log", "abs", "sqrt", "tanh", "sin", "cos", "floor", "ceil")
    },
    FLOATS,
    1,
)
_register(
    {"sigmoid": sigmoid, "rsqrt": lambda x: 1 / np.sqrt(x), "relu": lambda x: np.maximum(x, 0)},
    FLOATS,
    1,
)
_register({"silu": silu}, (F32, BF16), 1)

not_simulated("softsign pow", FLOATS)
not_simulated("tan asin acos atan sinh cosh asinh acosh atanh", (F32,))
not_simulated("elementwise_pow", (*FLOATS, I32), inputs=2)
not_simulated("remainder", (F32, BF16), inputs=2)


@kernel("swiglu", FLOATS, Arg.DATA, Arg.OPTIONAL)
def swiglu(x: Array, y: Array | None) -> Array:
    """Without y, the second half of x's last axis is y."""
    gate, up = np.split(x, 2, axis=-1) if y is None else (x, y)
    product: Array = silu(gate.astype(F32)).astype(x.dtype) * up
    return product


@kernel("scale", (*FLOATS, I32, I64), Arg.DATA, Arg.SCALAR, Arg.SCALAR, Arg.BOOL)
def scale(x: Array, factor: float, bias: float, bias_after: bool) -> Array:
    """In float32 whatever the dtype, so integers above 2 ** 24 lose bits."""
    shift = np.float32(bias) * np.float32(1 if bias_after else factor)
    scaled: Array = x.astype(F32) * np.float32(factor) + shift
    return scaled.astype(x.dtype)


@kernel("where", (*FLOATS, I32, I64), Arg.OTHER, Arg.DATA, Arg.DATA)
def where(condition: Array, x: Array, y: Array) -> Array:
    bits = f"u{x.itemsize}"
    return np.where(condition, x.view(bits), y.view(bits)).view(x.dtype)


@kernel("cast", (*EVERY_DTYPE, F8, F64), Arg.DATA, Arg.DTYPE)
def cast(x: Array, dtype: Dtype) -> Array:
    if F64 in (x.dtype, dtype):
        refuse("float64 goes through the host, which is not simulated")
    if x.dtype in FLOATS and dtype.kind in "iu":
        values, limits = wide(x), np.iinfo(dtype)
        if not np.all(
            (values == np.rint(values)) & (values >= limits.min) & (values <= limits.max)
        ):
            refuse(f"what {dtype} makes of a fraction, a NaN or a value out of range is unknown")
    # Whether this saturates at FP8's 240 is unknown. Infinity is the worse case.
    return (wide(x) if x.dtype == F8 else x).astype(dtype)
