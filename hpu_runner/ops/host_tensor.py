"""The one way from a NumPy array to a Paddle tensor."""

from __future__ import annotations

from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor

_HOST = paddle.CPUPlace()


def host_tensor(array: NDArray[Any]) -> Tensor:
    """Shares the memory of `array`, which must be contiguous and writable.

    Paddle 3.3's `Tensor()`, `to_tensor` and `from_dlpack` leak about 100 bytes in every call.
    """
    tensor: Tensor = paddle.empty([0], device=_HOST)
    tensor.get_tensor().set(array, _HOST, True)
    return tensor
