"""FP8 within the fused ops.

An op takes a multiplier for a tensor that it converts, and a descale for one that is FP8 already.
"""

from __future__ import annotations

import numpy as np

from hpu_runner.ops.sim.arrays import BF16, F8, F32, Array, Dtype, dot, wide
from hpu_runner.ops.sim.card import Launch
from hpu_runner.ops.sim.checks import expect_rank, refuse
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.prices import Cost, Work

FP8_MAX = 240.0
Group = tuple[Array, ...]  # the scales that turn one FP8 mode on; none if it is off


def group(dtypes: tuple[Dtype, ...] = (F32, BF16), /, **scales: Array | None) -> Group:
    """The scales in order. They come together or not at all."""
    given = {name: scale for name, scale in scales.items() if scale is not None}
    if 0 < len(given) < len(scales):
        refuse(f"it needs all of {', '.join(scales)}, or none")
    for name, scale in given.items():
        if scale.dtype not in dtypes or scale.shape != (1,):
            wanted = " or ".join(map(str, dtypes))
            refuse(f"{name} must be {wanted} [1], not {scale.dtype} {list(scale.shape)}")
    return tuple(given.values())


def dtypes_of(*groups: Group) -> tuple[tuple[Dtype, ...], ...]:
    """What a recipe freezes of its scales."""
    return tuple(tuple(scale.dtype for scale in scales) for scales in groups)


def converted(x: Array, multiplier: Array) -> Array:
    """x times `multiplier`, as FP8. It rounds half to even, and is taken to saturate."""
    codes: Array = np.clip(wide(x) * wide(multiplier), -FP8_MAX, FP8_MAX).astype(F8)
    return codes


def through_fp8(x: Array, multiplier: Array) -> Array:
    """The float32 values that a product sees of x: converted, under the multiplier's inverse."""
    values: Array = wide(converted(x, multiplier)) * wide((1 / multiplier).astype(multiplier.dtype))
    return values


def scaled_dot(x: Array, weight: Array, scales: Group, *, transposed: bool = False) -> Array:
    """`dot`, which runs in FP8 if it has x's multiplier and the weight's descale."""
    if not scales:
        return dot(x, weight, transposed=transposed)
    result: Array = dot(through_fp8(x, scales[0]), weight, transposed=transposed) * wide(scales[1])
    return result


def descale_of(x: Array) -> Array:
    """The descale that an op finds for itself: bfloat16 [1]. Zeros give 0, and so NaN codes."""
    descale: Array = (abs(wide(x)).max() / FP8_MAX).astype(BF16).reshape(1)
    return descale


def fused_quant(x: Array) -> Call:
    """x as FP8, and its descale."""
    expect_rank("x", x, x.ndim, BF16)

    def compute() -> list[Array]:
        descale = descale_of(x)
        return [converted(x, 1 / wide(descale)), descale]

    cost = Cost([Work(moved=2 * x.nbytes + x.size)])
    launch = Launch("fused_quant", (), [x.shape], {}, lambda: cost)
    return Call(launch, (F8, BF16), [x.shape, (1,)], compute)
