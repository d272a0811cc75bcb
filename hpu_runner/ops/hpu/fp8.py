"""FP8 as a Gaudi 2 has it: E4M3 up to 240, where checkpoints and Paddle's dtype reach 448.

A multiplier takes values into that range, and a descale takes codes back. Multipliers are powers of
two, so the ops invert them exactly, and a maximum that moves a little rarely changes a result.
"""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.device import Array, Device, bfloat16
from hpu_runner.ops.specs import CacheMaxima, Projection, Weights
from hpu_runner.ops.weightless import Weightless

FP8 = paddle.float8_e4m3fn
FP8_MAX = 240.0
Scales = tuple[Tensor | None, ...]  # a run of an op's arguments

_HEADROOM = 2.0  # for values beyond those that calibration saw
_ROUNDS_TO_MAX = 247.0
_ROUNDED_AT_ONCE = 2**18  # values, which then stay in the processor's cache
with np.errstate(invalid="ignore"):  # the code of each bfloat16
    _VALUES = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    _CODES = _VALUES.clip(-FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3).view(np.int8)


def codes_of(values: Array) -> Array:
    """The bits of `values` as FP8, in int8. They saturate."""
    codes: Array = _CODES.take(bfloat16(values))
    return codes


def put_codes(device: Device, codes: Array) -> Tensor:
    return device.put(codes).view(FP8)


def multiplier(maximum: float) -> float:
    return float(2.0 ** math.floor(math.log2(FP8_MAX / (_HEADROOM * maximum))))


def scale(device: Device, value: float | Array, dtype: str = "bfloat16") -> Tensor:
    """[1]. It is never shared, since an op takes two arguments at one address for one."""
    values = np.full(1, value, np.float32)
    return device.upload(bfloat16(values) if dtype == "bfloat16" else values)


def quantize(
    device: Device, spec: Projection, weights: Weights | None = None, *, by_output: bool = False
) -> tuple[Array, Array]:
    """The codes [in, out] of `spec`, or of `weights` that start with it, and descales [out or 1].

    A descale is the checkpoint's scale times a power of two, so that where one scale covered the
    same weights, their codes are halved and not rounded again.
    """
    weights = spec.widened() if weights is None else weights
    if isinstance(weights, Weightless):
        return weights.T.astype(np.int8), np.ones(len(weights) if by_output else 1, np.float32)
    step = max(_ROUNDED_AT_ONCE // weights.shape[1], 1)
    pieces = [slice(start, start + step) for start in range(0, len(weights), step)]
    largest = np.concatenate([abs(weights[rows].astype(np.float32)).max(1) for rows in pieces])
    device.note_parameter(largest)
    units = np.ones(1, np.float32)
    if spec.scales and spec.format == "fp8":
        units = np.where(spec.scales.factors[:, 0] > 0, spec.scales.factors[:, 0], np.float32(1))
    if not by_output:
        largest, units = largest.max(keepdims=True), units.max(keepdims=True)
    descales = np.ldexp(units, np.frexp(largest / units / _ROUNDS_TO_MAX)[1])
    descales[np.isinf(largest)] = np.nan  # or an infinite weight would saturate, and go unnoticed
    each = np.broadcast_to(descales, len(weights))[:, None]
    codes = [codes_of(weights[rows].astype(np.float32) / each[rows]) for rows in pieces]
    return np.concatenate(codes).T, descales


def matrix(
    device: Device, spec: Projection, weights: Weights | None = None
) -> tuple[Tensor, Scales]:
    """A dense weight [in, out], with its input's multiplier and its own descale."""
    assert spec.fp8 and spec.fp8.input_max
    codes, descale = quantize(device, spec, weights)
    scales = scale(device, multiplier(spec.fp8.input_max)), scale(device, descale)
    return put_codes(device, codes), scales


def convert(device: Device, x: Tensor, multipliers: Tensor) -> Tensor:
    """x [a, b] times `multipliers` [a or 1, 1], as FP8. Whether a cast saturates is unknown."""
    x = paddle.minimum(paddle.multiply(x, multipliers), device.number(FP8_MAX, "bfloat16"))
    codes: Tensor = paddle.maximum(x, device.number(-FP8_MAX, "bfloat16")).cast(FP8)
    return codes


class CacheScales:
    """One layer's scales for an FP8 cache, for the ordinary kernels."""

    def __init__(self, device: Device, maxima: CacheMaxima) -> None:
        self._device = device
        self.multipliers = np.array([[multiplier(maxima.keys)], [multiplier(maxima.values)]])
        self._inward, self._outward = (
            device.upload(bfloat16(each)) for each in (self.multipliers, 1 / self.multipliers)
        )

    def narrow(self, keys_values: Tensor) -> Tensor:
        """Keys and then values, in any shape -> FP8 in that shape."""
        codes = convert(self._device, keys_values.reshape([2, -1]), self._inward)
        return codes.reshape(keys_values.shape)

    def widen(self, codes: Tensor) -> Tensor:
        values: Tensor = paddle.multiply(codes.reshape([2, -1]).cast("bfloat16"), self._outward)
        return values.reshape(codes.shape)


def decode_scales(device: Device, maxima: CacheMaxima, score_scale: float) -> Scales:
    """The multipliers of scaled queries, keys, probabilities and values."""
    largest = (maxima.queries * score_scale, maxima.keys, 1 / _HEADROOM, maxima.values)
    return tuple(scale(device, multiplier(each), "float32") for each in largest)


def prefill_scales(
    device: Device, maxima: CacheMaxima, query_gain: float, output: Projection
) -> tuple[Scales, Scales]:
    """What makes queries, keys and values FP8, and all but the last scale of their attention."""
    assert output.fp8 and output.fp8.input_max
    heads = [multiplier(each) for each in (maxima.queries * query_gain, *maxima[1:])]
    shares, result = multiplier(1 / _HEADROOM), multiplier(output.fp8.input_max)
    attention = (*(1 / each for each in heads), shares, result, 1 / shares)
    return (
        tuple(scale(device, each) for each in heads),
        (*(scale(device, each, "float32") for each in attention), scale(device, 1 / result)),
    )
