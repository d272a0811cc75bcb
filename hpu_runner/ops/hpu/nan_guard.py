"""Keep one token's NaN from other requests, in a model whose weights can make one.

The vendor's attention ops spread a NaN to every row, and would leave it in the cache. But a layer
reads a normed input, so what it adds to the residual is bounded by its weights, whatever the
tokens. With no weight above W = 2 ** 13, the largest value is in a gated MLP: for H = 2 ** 14,
I = 2 ** 17 and 256 layers, under 256 * I * H ** 2 * W ** 5 = 2 ** 118, where bfloat16 reaches
2 ** 127. Such a model never overflows, so it runs without the guard's two launches a layer.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.groups import Group
from hpu_runner.ops.hpu.device import Device


def without_nan(device: Device, x: Tensor) -> Tensor:
    """x with zeros for NaN. The residual keeps it, so that the token's own request fails."""
    if device.stays_finite:
        return x
    return paddle.where(device.is_finite(x), x, device.zeros(x.shape))


def agree_on_guard(device: Device, groups: Iterable[Group]) -> None:
    """A NaN from one rank's share of the weights reaches the others in the next sum."""
    for group in groups:
        if group.host_max(np.array([not device.stays_finite], np.int32))[0]:
            device.stays_finite = False
