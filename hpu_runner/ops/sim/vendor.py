"""The simulated `paddle_custom_device.intel_hpu`: the fused ops, on tensors of the card."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.sim import arrays
from hpu_runner.ops.sim.arrays import Array
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.checks import RefusedError, check_addresses, refuse
from hpu_runner.ops.sim.fused import decode, experts, fp8, mlp, qkv, sdpa
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.plugin import DEVICE_TYPE

_DTYPES = {getattr(paddle, dtype.name): dtype for dtype in arrays.EVERY_DTYPE}
_DTYPES[paddle.float8_e4m3fn] = arrays.F8
_PADDLE_DTYPES = {dtype: theirs for theirs, dtype in _DTYPES.items()}
_WRITTEN = {"index_copy_": ("input",), "fused_block_attention": ("key_cache", "value_cache")}


class Vendor:
    """The vendor's module of fused ops, for one simulated card."""

    def __init__(self, card: Card) -> None:
        self.card, self.place = card, paddle.CustomPlace(DEVICE_TYPE, card.module)
        # The plugin learns from a kernel where Paddle keeps the current stream.
        paddle.full([0], 0.0, device=self.place)
        self.fused_qkv_rope = self._op(qkv.fused_qkv_rope)
        self.fused_qkv_rope_bf16 = self._op(qkv.fused_qkv_rope_bf16)
        self.index_copy_ = self._op(qkv.index_copy_)
        self.fused_sdpa_proj = self._op(sdpa.fused_sdpa_proj)
        self.fused_sdpa_proj_t = self._op(sdpa.fused_sdpa_proj_t)
        self.fused_block_attention = self._op(decode.fused_block_attention)
        self.fused_flatpa_proj = self._op(decode.fused_flatpa_proj)
        self.fused_mlp = self._op(mlp.fused_mlp)
        self.fused_mlp_bf16 = self._op(mlp.fused_mlp_bf16)
        self.fused_gate_moe = self._op(experts.fused_gate_moe)
        self.fused_gate_moe_fp8 = self._op(experts.fused_gate_moe_fp8)
        self.fused_quant = self._op(fp8.fused_quant)
        self.num_experts = 0  # on all ranks, if the back end has said
        mixtures = experts.mixtures_among(lambda: self.num_experts)
        self.mixture_of_experts, self.mixture_of_experts_fp8 = map(self._op, mixtures)

    def _op(self, describe: Callable[..., Call]) -> Callable[..., Any]:
        """`describe` on tensors. Its parameters are the vendor's, by name and in order."""
        name, code = describe.__name__, describe.__code__
        names, written = code.co_varnames[: code.co_argcount], _WRITTEN.get(name, ())
        dry_calls: dict[Hashable, Call] = {}  # by signature

        def checked(positional: Sequence[Any], named: dict[str, Any]) -> tuple[Call, object]:
            """The call, and the tensors whose memory it reads, which must outlive it."""
            given = dict(zip(names, positional, strict=False), **named)
            if len(given) != len(positional) + len(named):
                raise TypeError(f"{name} takes each of {', '.join(names)} once")
            tensors = {
                key: _readable(key, value, key in written)
                for key, value in given.items()
                if isinstance(value, Tensor)
            }
            lists = {
                key: [_readable(key, x, False) for x in value]
                for key, value in given.items()
                if isinstance(value, list)
            }
            every = [*tensors.values(), *(x for each in lists.values() for x in each)]
            check_addresses([x.data_ptr() for x in every if x.size])
            given |= {key: _view(x) for key, x in tensors.items()}
            given |= {key: [*map(_view, each)] for key, each in lists.items()}
            return describe(**given), every

        @functools.wraps(describe)
        def op(*positional: Any, **named: Any) -> Any:
            self.card.use()
            try:
                signature = _signature(positional, named) if self.card.dry else None
                call = dry_calls.get(signature)
                if call is None:
                    call, _alive = checked(positional, named)
                    if signature:
                        dry_calls[signature] = call
                results = self._run(call)
            except RefusedError as reason:
                raise reason.naming(name) from None
            if not results:
                return positional[0] if positional else named[written[0]]
            return results if len(results) > 1 else results[0]

        return op

    def _run(self, call: Call) -> list[Tensor]:
        dtypes = call.dtype if isinstance(call.dtype, tuple) else [call.dtype] * len(call.shapes)
        results = [self._empty(*each) for each in zip(dtypes, call.shapes, strict=True)]
        # A launch that is skipped leaves in its results whatever their memory held.
        if call.launch and self.card.launch(call.launch) and not self.card.dry:
            with np.errstate(all="ignore"):
                for tensor, values in zip(results, call.compute(), strict=True):
                    _view(tensor)[...] = values.reshape(tensor.shape)
        return results + [self._empty(*each) for each in call.unset]

    def _empty(self, dtype: arrays.Dtype, shape: Sequence[int]) -> Tensor:
        if dtype == arrays.F8:  # Paddle's `empty` has no FP8 for a plugin
            return self._empty(arrays.U8, shape).view(paddle.float8_e4m3fn)
        tensor: Tensor = paddle._C_ops.empty([*shape], _PADDLE_DTYPES[dtype], self.place)
        return tensor


def _signature(positional: Sequence[Any], named: dict[str, Any]) -> Hashable:
    """All of a call but the contents of its tensors, or None if one must first be copied."""
    parts: list[object] = [*named]
    for value in (*positional, *named.values()):
        if isinstance(value, list):  # of hundreds of experts, so the first stands for all
            parts.append((len(value), _signature(value[:1], {})))
        elif not isinstance(value, Tensor):
            parts.append(value)
        elif value.is_contiguous():
            parts += value.shape
            parts.append(id(value.dtype))  # each exists once, and is slow to hash
        else:
            return None
    return tuple(parts)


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
