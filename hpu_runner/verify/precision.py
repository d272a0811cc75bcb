"""The unit that tolerances are counted in."""

from __future__ import annotations


def rounding(dtype: str, quantization: str | None = None) -> float:
    """The error that one step of a computation may add, relative to its largest result."""
    if quantization:
        return 2 * 2.0**-7  # one level of int8, for each side of a product
    if dtype == "bfloat16":
        return 2.0**-8  # half the spacing of 8 significant bits
    # The same for 24 bits. Here the order of a sum shows too: over 1,024 terms, 32 times that.
    return 2.0**-24 * 32
