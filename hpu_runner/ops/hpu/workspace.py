"""Notice, in warmup, a recipe that the plugin skips for lack of workspace.

It reports nothing then, and the result holds whatever was in its memory. All recipes share one
workspace, which only grows, so it is enough to see each op's largest call run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from hpu_runner.errors import DeviceError
from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.device import Device, bfloat16

# What each op's workspace grows with, from its arguments. Their first is the activations.
_SIZES: dict[str, Callable[..., int]] = {
    "fused_sdpa_proj": lambda q, keys_values, *_: math.prod(q.shape) * keys_values.shape[2],
    "fused_mlp": lambda x, gate, *_: x.shape[0] * gate.shape[1],
    "fused_sdpa_proj_t": lambda q, keys_values, *_: math.prod(q.shape) * keys_values.shape[2],
    "fused_block_attention": lambda *given: math.prod(given[2].shape[1:]) * given[5].shape[0],
    "fused_mlp_bf16": lambda x, gate_up, *_: x.shape[0] * gate_up.shape[1],
}


def no_workspace(op: str) -> DeviceError:
    return DeviceError(
        f"the card has no memory left for the workspace of {op}, and would skip it in silence: "
        "lower num_blocks, max_model_len or max_num_batched_tokens"
    )


class CheckedVendor:
    """The vendor's ops, each of which is tried out before a call that is its largest so far."""

    def __init__(self, device: Device) -> None:
        self._device, self._vendor = device, device.vendor
        self._largest = dict.fromkeys(_SIZES, 0)

    def __getattr__(self, name: str) -> Any:
        op = getattr(self._vendor, name)
        if name not in _SIZES:
            return op

        def checked(x: Tensor, *others: Any) -> Any:
            if (size := _SIZES[name](x, *others)) > self._largest[name]:
                self._largest[name] = size
                if not self._runs(lambda x: op(x, *others), x):
                    raise no_workspace(name)
            return op(x, *others)

        return checked

    def _runs(self, op: Callable[[Tensor], Tensor], like: Tensor) -> bool:
        """NaN must give NaN, and then zeros must not. Stale memory cannot do both."""
        device = self._device
        bits = fp8.codes_of if like.dtype == fp8.FP8 else bfloat16
        uploaded = (device.upload(bits(np.full(like.shape, value, "f4"))) for value in (np.nan, 0))
        inputs = [x if x.dtype == like.dtype else x.view(like.dtype) for x in uploaded]
        from_nan, from_zeros = (np.isnan(device.fetch(op(x)[:1])).all() for x in inputs)
        return bool(from_nan and not (from_zeros and device.stays_finite))
