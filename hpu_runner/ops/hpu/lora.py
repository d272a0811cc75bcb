"""LoRA on the card. Every token is multiplied by all seats' factors, and a mask keeps its own.

So no shape depends on which adapters run. A step without any runs the fused ops as they are.
T: tokens in a pass. S: seats. K: the highest rank, times the projections that share an input.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias
from weakref import WeakSet

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.ops.contract import PassOp, RowOp
from hpu_runner.ops.hpu.attention import FusedAttention
from hpu_runner.ops.hpu.device import Array, Device, Field, Packet, bfloat16
from hpu_runner.ops.hpu.layers import FusedMlp
from hpu_runner.ops.lora import Adapter, LoraLimits
from hpu_runner.ops.specs import AttentionSpec, MlpSpec, Projection

# Does to a part's [out, rank] what packing did to its weights.
Fold: TypeAlias = Callable[[int, Array], Array]


class Seats:
    """The seats of all targets, and the ops that use them."""

    def __init__(self, device: Device, limits: LoraLimits | None) -> None:
        self._device, self._limits = device, limits or LoraLimits(0, 0)
        self._factors = WeakSet[_StackedFactors]()  # they go with the model's ops
        self._of_tokens: Field | None = None  # [T] 0 is no seat, and 1 the first
        self._masks: dict[int, Tensor] = {}  # this step's, by K

    def put(self, seat: int, adapter: Adapter) -> None:
        for factors in self._factors:
            factors.put(seat, adapter)

    def request(self, packet: Packet, seats: Ints | None) -> None:
        """Add the seat of each token to the step's upload."""
        self._of_tokens, self._masks = None if seats is None else packet.ints(seats + 1), {}

    def linear(self, base: RowOp, parts: Sequence[Projection], fold: Fold | None = None) -> RowOp:
        """`base`, whose outputs are those of `parts` side by side, and their updates."""
        if not any(part.lora for part in parts):
            return base
        factors = _StackedFactors(self._device, self._limits, parts, fold)
        self._factors.add(factors)

        def project(x: Tensor) -> Tensor:
            if self._of_tokens is None:
                return base(x)
            inner = paddle.matmul(x, factors.a, transpose_y=True)
            own = paddle.multiply(inner, self._mask(factors.each))
            return paddle.add(base(x), paddle.matmul(own, factors.b))

        return project

    def mlp(self, fused: FusedMlp, spec: MlpSpec) -> RowOp:
        assert spec.gate
        if not (spec.gate.lora or spec.up.lora or spec.down.lora):
            return fused
        gate_up = self.linear(fused.gate_up, [spec.gate, spec.up])
        down = self.linear(fused.down, [spec.down])
        # Its public name differs between Paddle's releases.
        swiglu: Callable[..., Tensor] = paddle._C_ops.swiglu
        return lambda x: fused(x) if self._of_tokens is None else down(swiglu(gate_up(x), None))

    def attention(self, fused: FusedAttention, spec: AttentionSpec) -> PassOp:
        assert spec.key_value
        parts = [spec.query, spec.key_value.key, spec.key_value.value]
        if not any(part.lora for part in (*parts, spec.output)):
            return fused
        qkv = self.linear(fused.qkv.project, parts, fused.qkv.fold)
        attend, output = fused.without_projections(spec), self.linear(fused.output, [spec.output])

        def attention(x: Tensor, meta: ForwardMeta) -> Tensor:
            return fused(x, meta) if self._of_tokens is None else output(attend(qkv(x), meta))

        return attention

    def _mask(self, each: int) -> Tensor:
        """[T, S * K]: ones in the K columns of each token's seat."""
        if each not in self._masks:
            assert self._of_tokens
            seats = self._limits.seats
            table = self._device.constant(
                ("seat masks", each),
                lambda: bfloat16(np.eye(seats + 1, seats, -1, np.float32).repeat(each, axis=1)),
            )
            self._masks[each] = paddle.index_select(table, self._of_tokens.tensor)
        return self._masks[each]


class _StackedFactors:
    """All seats' factors for projections that share an input. Zeros fill what an adapter lacks."""

    def __init__(
        self, device: Device, limits: LoraLimits, parts: Sequence[Projection], fold: Fold | None
    ) -> None:
        self._device, self._rank, self._fold = device, limits.rank, fold
        self._targets = [part.lora for part in parts]
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()
        self.each = len(parts) * limits.rank  # K
        self._by_seat = [
            paddle.full([limits.seats, self.each, width], 0.0, "bfloat16", device=device.place)
            for width in (parts[0].shape[1], self._starts[-1])
        ]
        # Views: [S * K, in] and [S * K, out].
        self.a, self.b = (stack.reshape([-1, stack.shape[2]]) for stack in self._by_seat)

    def put(self, seat: int, adapter: Adapter) -> None:
        a, b = (np.zeros(stack.shape[1:], np.uint16) for stack in self._by_seat)
        for at, target in enumerate(self._targets):
            if factors := target and adapter.get(target):
                rows = slice(at * self._rank, at * self._rank + len(factors.a))
                scaled = factors.scaled_b()
                packed = self._fold(at, scaled) if self._fold else bfloat16(scaled)
                a[rows] = bfloat16(factors.a)
                b[rows, self._starts[at] : self._starts[at + 1]] = packed.T
        device, index = self._device, self._device.number(seat, "int32", rank=1)
        for stack, values in zip(self._by_seat, (a, b), strict=True):
            device.vendor.index_copy_(stack, index, device.upload(values[None]), 0)
