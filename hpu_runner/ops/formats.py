"""Number formats: how wide each is, and how a checkpoint's weights become floats."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = NDArray[Any]

_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8}


def count_bytes(values: int, dtype: str) -> int:
    """The memory that this many values take, without any scales."""
    return -(-values * _BITS[dtype] // 8)


class WeightFormat:
    """How a checkpoint stores a projection's weights. This one has a float for each.

    A packed format overrides both methods. It is then right on every back end, which widens it,
    and stays narrow on one that knows it by name.
    """

    name = "float"

    def shape(self, stored: Weights) -> tuple[int, int]:
        """The projection's outputs and inputs."""
        return stored.shape[0], stored.shape[1]

    def widen(self, stored: Weights, scales: Weights | None) -> Weights:
        """-> [out, in] float32, float16 or bfloat16. Here scales broadcast to that shape."""
        if scales is None:
            return stored
        return stored.astype(np.float32) * scales.astype(np.float32)


FLOAT = WeightFormat()
