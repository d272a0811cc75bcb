"""The simulated `paddle_custom_device.intel_hpu`: the fused ops, on tensors of the card."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.sim import arrays
from hpu_runner.ops.sim.arrays import Array
from hpu_runner.ops.sim.card import Card, RefusedError, check_addresses, refuse
from hpu_runner.ops.sim.fused import decode, mlp, qkv, sdpa
from hpu_runner.ops.sim.plugin import DEVICE_TYPE

_DTYPES = {getattr(paddle, dtype.name): dtype for dtype in arrays.EVERY_DTYPE}
_PADDLE_DTYPES = {dtype: theirs for theirs, dtype in _DTYPES.items()}
_WRITTEN = {"index_copy_": ("input",), "fused_block_attention": ("key_cache", "value_cache")}


class Vendor:
    def __init__(self, card: Card) -> None:
        self.card, self.place = card, paddle.CustomPlace(DEVICE_TYPE, 0)
        self.fused_qkv_rope = self._op(qkv.fused_qkv_rope)
        self.fused_qkv_rope_bf16 = self._op(qkv.fused_qkv_rope_bf16)
        self.index_copy_ = self._op(qkv.index_copy_)
        self.fused_sdpa_proj = self._op(sdpa.fused_sdpa_proj)
        self.fused_sdpa_proj_t = self._op(sdpa.fused_sdpa_proj_t)
        self.fused_block_attention = self._op(decode.fused_block_attention)
        self.fused_flatpa_proj = self._op(decode.fused_flatpa_proj)
        self.fused_mlp = self._op(mlp.fused_mlp)
        self.fused_mlp_bf16 = self._op(mlp.fused_mlp_bf16)
        self.fused_gate_moe = self._op(mlp.fused_gate_moe)

    def _op(self, compute: Callable[..., Array | list[Array]]) -> Callable[..., Any]:
        """`compute` on tensors. Its parameters are the vendor's, by name and in order."""
        names = compute.__code__.co_varnames[: compute.__code__.co_argcount]
        written = _WRITTEN.get(compute.__name__, ())

        @functools.wraps(compute)
        def op(*positional: Any, **named: Any) -> Any:
            given = dict(zip(names, positional, strict=False), **named)
            if len(given) != len(positional) + len(named):
                raise TypeError(f"{compute.__name__} takes each of {', '.join(names)} once")
            self.card.use()
            try:
                tensors = {
                    name: _readable(name, value, name in written)
                    for name, value in given.items()
                    if isinstance(value, Tensor)
                }
                check_addresses([x.data_ptr() for x in tensors.values() if x.size])
                views = {name: _view(tensor) for name, tensor in tensors.items()}
                with np.errstate(all="ignore"):
                    result = compute(**given | views)
            except RefusedError as reason:
                raise reason.naming(compute.__name__) from None
            if isinstance(result, list):
                return [self._tensor(values) for values in result]
            if written and result is views[written[0]]:
                return tensors[written[0]]
            return self._tensor(result)

        return op

    def _tensor(self, values: Array) -> Tensor:
        tensor: Tensor = paddle._C_ops.empty(
            [*values.shape], _PADDLE_DTYPES[values.dtype], self.place
        )
        _view(tensor)[...] = values
        return tensor


def _readable(name: str, tensor: Tensor, is_written: bool) -> Tensor:
    if not tensor.place.is_custom_place():
        refuse(f"{name} is not on the card")
    if tensor.dtype not in _DTYPES:
        refuse(f"{name} is {tensor.dtype}, which is not simulated")
    if tensor.is_contiguous():
        return tensor
    if is_written:
        refuse(f"{name} is not contiguous, so Paddle would copy it and the write would be lost")
    return tensor.detach().contiguous()


def _view(tensor: Tensor) -> Array:
    return arrays.view(tensor.data_ptr(), tensor.shape, _DTYPES[tensor.dtype])
