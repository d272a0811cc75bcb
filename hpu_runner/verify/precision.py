"""The error that each precision brings to a right back end. docs/verify.md has the measurements."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Precision:
    """The standard deviations of the error that one op's input or result picks up."""

    of_value: float  # relative to each value
    of_row: float  # relative to the root mean square of a row that meets a quantized matrix
    op_tolerance: float  # the mean error allowed to an op with one rounding; see `ops.py`
    scale_tolerance: float  # how far off rounded weights can make a model's attention scale seem
    of_cached: float = 0.0  # relative to the root mean square of a head's key or value
    at_ends: bool = True  # whether `of_row` is also for the embedding and the head


_PRECISIONS = {
    # Here the order of a sum's terms shows more than the rounding of its result.
    "float32": Precision(32 * 2.0**-24, 0.0, 16 * 2.0**-24, 1e-4),
    "bfloat16": Precision(2.0**-9, 0.0, 2.0**-8, 0.005),
    "int8": Precision(2.0**-9, 1.5 * 2.0**-7, 1.6 * 2.0**-7, 0.01),
    # Each of FP8's roundings is 2.65% of a value, and a product has one on each side.
    "fp8": Precision(2.0**-9, 0.0375, 0.04, 0.02, at_ends=False),
    "int4": Precision(2.0**-9, 1.25 * 2.0**-4, 1.25 * 2.0**-4, 0.05),
}
# Of a narrow KV cache. A head's largest value is about 2.7 times its root mean square, and rounding
# is uniform over a 127th of that. With an FP8 cache the queries are rounded too.
_CACHE_ERRORS = {"auto": 0.0, "int8": 2.7 / 127 / 12**0.5, "fp8": 0.0265 * 1.5**0.5}


def precision_of(dtype: str, quantization: str | None = None, cache: str = "auto") -> Precision:
    return replace(_PRECISIONS[quantization or dtype], of_cached=_CACHE_ERRORS[cache])
