"""Number formats: how wide each is, and how a quantized checkpoint's codes become weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Weights = NDArray[Any]
Format = Literal["float", "fp8", "int8", "int4", "fp4"]

# The dtype of each format's codes. A 4-bit code is the low half of a byte of its own.
CODE_DTYPES: dict[Format, np.dtype[Any]] = {
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
    "int8": np.dtype(np.int8),
    "int4": np.dtype(np.uint8),  # 0 to 15, always with zero points
    "fp4": np.dtype(ml_dtypes.float4_e2m1fn),
}

_FORMATS = {dtype: name for name, dtype in CODE_DTYPES.items()}
# `quantization: int4` adds a byte for each 32 weights, and a float for each 256 at most.
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "fp8": 8, "int4": 4.375}
_WIDENED_AT_ONCE = 2**18  # values, which then stay in the processor's cache


def count_bytes(values: int, dtype: str) -> int:
    """The memory that this many values take. Only int4's scales are enough to count."""
    return math.ceil(values * _BITS[dtype] / 8)


def format_of(weights: Weights) -> Format:
    return _FORMATS.get(weights.dtype, "float")


class Scales(NamedTuple):
    """What makes weights of codes [out, in], whose inputs fall into G groups.

    With g = groups[i], weight [o, i] is (codes[o, i] - zero_points[o, g]) * factors[o, g]. A scale
    of a tile or of a whole tensor is repeated for each output.
    """

    factors: NDArray[np.float32]  # [out, G]
    groups: NDArray[np.int32]  # [in]; rising, unless the checkpoint has an activation order
    zero_points: NDArray[np.int8] | None = None  # [out, G]
    # The largest magnitudes that the checkpoint's calibration saw, where it stores them.
    input_max: float | None = None
    output_max: float | None = None  # of keys after their rotation, and of values

    def of_outputs(self, choose: Callable[[Weights], Weights]) -> Scales:
        """The scales of the codes that `choose` makes, by picking or adding rows."""
        zero_points = None if self.zero_points is None else choose(self.zero_points)
        return self._replace(factors=choose(self.factors), zero_points=zero_points)

    def widen(self, codes: Weights) -> Weights:
        """-> [out, in] float32, in which each product is rounded once at most."""
        if not isinstance(codes, np.ndarray):  # a dry run's weights have no values
            return codes.astype(np.float32)
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
        weights = np.empty(codes.shape, np.float32)
        step = max(_WIDENED_AT_ONCE // codes.shape[1], 1)
        for start in range(0, len(codes), step):
            rows = slice(start, start + step)
            values.take(codes[rows].view(np.uint8), out=weights[rows], mode="clip")
            if self.zero_points is not None:
                weights[rows] -= self.zero_points[rows].take(self.groups, axis=1)
            weights[rows] *= self.factors[rows].take(self.groups, axis=1)
        return weights
