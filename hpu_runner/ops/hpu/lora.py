"""LoRA on the card. Every token is multiplied by all seats' factors, and a mask keeps its own.

So no shape depends on which adapters run. In bfloat16, a step without any runs the fused ops as
they are. FP8 products exist only within the fused ops, so those always run on widened weights.
T: tokens in a pass. S: seats. K: a seat's rows or columns, as in factors.py.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from weakref import WeakSet

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.ops.contract import PassOp, RowOp
from hpu_runner.ops.hpu.attention import FusedAttention
from hpu_runner.ops.hpu.device import Array, Device, Field, Packet, bfloat16
from hpu_runner.ops.hpu.factors import Fold, InputFactors, Matrix, OutputFactors
from hpu_runner.ops.hpu.layers import FusedMlp, Linear
from hpu_runner.ops.lora import Adapter, LoraLimits
from hpu_runner.ops.specs import AttentionSpec, MlpSpec, Projection


class Seats:
    """The seats of all targets, and the ops that use them."""

    def __init__(self, device: Device, limits: LoraLimits | None) -> None:
        self._device, self._limits = device, limits or LoraLimits(0, 0)
        self._factors = WeakSet[InputFactors | OutputFactors]()  # they go with the model's ops
        self._of_tokens: Field | None = None  # [T] 0 is no seat, and 1 the first
        self._by_token: dict[Hashable, Tensor] = {}  # this step's rows of the seats' tables

    def put(self, seat: int, adapter: Adapter) -> None:
        for factors in self._factors:
            factors.put(seat, adapter)

    def request(self, packet: Packet, seats: Ints | None) -> None:
        """Add the seat of each token to the step's upload."""
        self._of_tokens, self._by_token = None if seats is None else packet.ints(seats + 1), {}

    def linear(self, base: Linear, spec: Projection) -> RowOp:
        if not spec.lora:
            return base
        product = self._product([spec], base)
        return lambda x: base(x) if self._of_tokens is None else base.add_bias(product(x))

    def mlp(self, fused: FusedMlp, spec: MlpSpec) -> RowOp:
        assert spec.gate
        parts = [spec.gate, spec.up]
        if not any(part.lora for part in (*parts, spec.down)):
            return fused
        if spec.up.fp8:
            widen = self._widen(self._inputs(parts, fused.gate_up), fused.gate_up)
            narrow = self._narrow(spec.down, fused.down)
            return lambda x: narrow(fused(widen(x)))
        gate_up, down = self._product(parts, *fused.gate_up), self.linear(fused.down, spec.down)
        # Its public name differs between Paddle's releases.
        swiglu: Callable[..., Tensor] = paddle._C_ops.swiglu
        return lambda x: fused(x) if self._of_tokens is None else down(swiglu(gate_up(x), None))

    def attention(self, fused: FusedAttention, spec: AttentionSpec) -> PassOp:
        assert spec.key_value
        parts = [spec.query, spec.key_value.key, spec.key_value.value]
        if not any(part.lora for part in (*parts, spec.output)):
            return fused
        factors = self._inputs(parts, [fused.qkv], fused.qkv.fold)
        if spec.query.fp8:
            widen = self._widen(factors, [fused.qkv])
            narrow = self._narrow(spec.output, fused.output)
            fused.claim_recipes(spec)
            return lambda x, meta: narrow(fused(widen(x), meta))
        heads = fused.up_to_heads(spec, *factors.weights)
        output = self.linear(fused.output, spec.output)

        def attention(x: Tensor, meta: ForwardMeta) -> Tensor:
            if self._of_tokens is None:
                return fused(x, meta)
            return output(heads(self._beside(x, factors), meta))

        return attention

    def _inputs(
        self, parts: Sequence[Projection], matrices: Sequence[Matrix], fold: Fold | None = None
    ) -> InputFactors:
        factors = InputFactors(self._device, self._limits, parts, matrices, fold)
        self._factors.add(factors)
        return factors

    def _product(self, parts: Sequence[Projection], matrix: Matrix) -> RowOp:
        """With the matrix and its updates, and without a bias."""
        factors = self._inputs(parts, [matrix])
        return lambda x: paddle.matmul(self._beside(x, factors), factors.weights[0])

    def _widen(self, factors: InputFactors, matrices: Sequence[Matrix]) -> RowOp:
        """Give the matrices their rows for good. Returns what makes their input."""
        for matrix, weight in zip(matrices, factors.weights, strict=True):
            matrix.weight = weight
        return lambda x: self._beside(x, factors)

    def _beside(self, x: Tensor, factors: InputFactors) -> Tensor:
        """[T, in] -> [T, in + S * K]"""
        if self._of_tokens is None:
            return paddle.concat([x, self._device.zeros([x.shape[0], factors.a.shape[0]])], axis=1)
        mask = self._looked_up(("mask", factors.each), lambda: bfloat16(self._own(factors.each)))
        inner = paddle.matmul(x, factors.a, transpose_y=True)
        return paddle.concat([x, paddle.multiply(inner, mask)], axis=1)

    def _narrow(self, spec: Projection, linear: Linear) -> RowOp:
        """Give `linear` its columns for good. Returns what finishes its [T, out + S * K]."""
        factors = OutputFactors(self._device, self._limits, spec, linear)
        add_bias = linear.take_bias()
        self._factors.add(factors)
        width, each = factors.outputs, factors.each

        def columns() -> Array:
            """Others' seats read the column of zeros, so one launch both cuts and masks."""
            own = self._own(each)
            every = width + np.arange(own.shape[1], dtype=np.int32)
            return np.where(own, every, every[-1])

        def narrow(wide: Tensor) -> Tensor:
            result = wide[:, :width].contiguous()
            if self._of_tokens is not None:
                inner = paddle.index_sample(wide, self._looked_up(("columns", width), columns))
                result = paddle.add(result, paddle.matmul(inner, factors.b))
            return add_bias(result)

        return narrow

    def _own(self, each: int) -> Array:
        """[1 + S, S * K]: ones in the K columns of each seat, after a row for no seat."""
        seats = self._limits.seats
        return np.eye(seats + 1, seats, -1, np.float32).repeat(each, axis=1)

    def _looked_up(self, name: Hashable, table: Callable[[], Array]) -> Tensor:
        """Each token's row of a table by seat."""
        if name not in self._by_token:
            assert self._of_tokens
            rows = self._device.constant(("by seat", name), table)
            self._by_token[name] = paddle.index_select(rows, self._of_tokens.tensor)
        return self._by_token[name]
