"""The ops that treat each token on its own."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor
from paddle.incubate.nn.functional import fused_rms_norm

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.contract import PairOp, RowOp
from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.device import Array, Device, bfloat16
from hpu_runner.ops.hpu.inputs import PassInputs
from hpu_runner.ops.specs import (
    EmbeddingSpec,
    MlpSpec,
    NormSpec,
    Projection,
)


class Linear:
    """A projection, as a matmul and an add. An FP8 one only lends its parts to a fused op."""

    scales: fp8.Scales = (None, None)  # of an FP8 one: its input's multiplier, and its descale

    def __init__(self, device: Device, spec: Projection) -> None:
        if spec.fp8:
            self.weight, self.scales = fp8.matrix(device, spec)
        else:
            self.weight = device.weight(spec.widened().T)  # [in, out]
        self._bias = None if spec.bias is None else device.weight(spec.bias[None])

    def __call__(self, x: Tensor) -> Tensor:
        return self.add_bias(paddle.matmul(x, self.weight))

    def add_bias(self, y: Tensor) -> Tensor:
        """Add the bias alone, after a fused op that took the weight and has no place for it."""
        return y if self._bias is None else paddle.add(y, self._bias)

    def take_bias(self) -> RowOp:
        """`add_bias`, which from now on is the caller's to run."""
        add_bias, self._bias = copy.copy(self).add_bias, None
        return add_bias


class Identity(Linear):
    """The projection that changes nothing, for a fused op that must have one."""

    def __init__(self, device: Device, size: int) -> None:
        self.weight, self._bias = device.identity(size), None


class Embedding:
    """The token table, and any tables of positions and token types."""

    def __init__(self, device: Device, spec: EmbeddingSpec) -> None:
        self._device, self._count = device, len(spec.tokens)
        # The last row is zeros, for the ids of other ranks.
        table = np.pad(bfloat16(spec.tokens), ((0, 1), (0, 0)))
        self._tokens = device.put(table)
        if isinstance(table, np.ndarray):  # a dry run's has no values
            real = table[:-1][: (spec.vocab_size or self._count) - spec.first_token]
            device.has_zero_token |= not real.max(axis=1).all()
        self._rows = None  # by id, where the table holds a share of the vocabulary
        if spec.vocab_size is not None and (spec.first_token or self._count < spec.vocab_size):
            rows = np.arange(spec.vocab_size, dtype=np.int32) - spec.first_token
            self._rows = device.put(np.where((rows >= 0) & (rows < self._count), rows, self._count))
        self._positions = None if spec.positions is None else device.weight(spec.positions)
        self._types = None if spec.token_types is None else device.weight(spec.token_types)
        self.kind = ("embedding", spec.positions is None, spec.token_types is None)

    def request(self, inputs: PassInputs) -> list[object]:
        return [
            self._positions is not None and inputs.positions,
            self._types is not None and inputs.token_types,
        ]

    def __call__(self, ids: Tensor, meta: ForwardMeta, /) -> Tensor:
        rows = ids if self._rows is None else paddle.index_select(self._rows, ids)
        x = paddle.index_select(self._tokens, rows)
        if self._positions is not None:
            x = paddle.add(x, paddle.index_select(self._positions, meta.device.positions.tensor))
        if self._types is not None:
            x = paddle.add(x, paddle.index_select(self._types, meta.device.token_types.tensor))
        return x

    def tied_head(self) -> RowOp:
        table = self._tokens[: self._count]
        return lambda rows: paddle.matmul(rows, table, transpose_y=True).cast("float32")


def head(device: Device, spec: Projection) -> RowOp:
    linear = Linear(device, spec)
    return lambda rows: linear(rows).cast("float32")


class Norm:
    """A norm. The plugin has no LayerNorm, so that is the RMS norm of x less its mean."""

    def __init__(self, device: Device, spec: NormSpec) -> None:
        def put(values: Array) -> Tensor:
            return device.put(values.astype(np.float32)) if spec.centered else device.weight(values)

        self._eps, self._centered = spec.eps, spec.centered
        device.stays_finite &= spec.eps > 1e-30  # or a row of zeros gives 0 / 0
        self._weight = put(spec.weight)
        self._bias = None if spec.bias is None else put(spec.bias[None])

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> tuple[Tensor, Tensor]:
        if not self._centered:
            return self._rms(x, residual)
        total = x if residual is None else paddle.add(x, residual)
        wide = total.cast("float32")
        centered = paddle.subtract(wide, paddle.mean(wide, axis=1, keepdim=True))
        return self._rms(centered, None)[0].cast("bfloat16"), total

    def _rms(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        # The kernel accepts a bias and ignores it.
        results = fused_rms_norm(x, self._weight, None, self._eps, 1, residual=residual)
        normed = results[0] if self._bias is None else paddle.add(results[0], self._bias)
        return normed, x if residual is None else results[1]


def head_norm(device: Device, spec: NormSpec) -> RowOp:
    norm, size = Norm(device, spec), len(spec.weight)
    return lambda x: norm(x.reshape([-1, size]))[0].reshape(x.shape)


def is_swiglu(spec: MlpSpec) -> bool:
    """Whether this is the one MLP that the vendor's ops have, but for a bias on `down`."""
    return (
        spec.gate is not None
        and spec.activation == "silu"
        and spec.gate.bias is spec.up.bias is None
        and spec.down.shape[0] == spec.up.shape[1]
    )


@dataclass
class _GateUp:
    """The gate and up weights side by side."""

    weight: Tensor
    scales: fp8.Scales = (None, None)


class FusedMlp:
    """The vendor's MLP. Gate and up are one matrix, or in FP8 two, so that each has its scale."""

    def __init__(self, device: Device, spec: MlpSpec) -> None:
        assert spec.gate
        self._device, self.down = device, Linear(device, spec.down)
        self.gate_up: list[Linear | _GateUp] = (
            [Linear(device, spec.gate), Linear(device, spec.up)]
            if spec.up.fp8
            else [_GateUp(device.put(pack_gate_up(spec, spec.up.shape[0])))]
        )

    def __call__(self, x: Tensor) -> Tensor:
        vendor, down = self._device.vendor, self.down
        if len(self.gate_up) == 1:
            return down.add_bias(
                vendor.fused_mlp_bf16(x, self.gate_up[0].weight, None, down.weight)
            )
        gate, up = self.gate_up
        scales = (*gate.scales, up.scales[1], *down.scales)
        return down.add_bias(
            vendor.fused_mlp(x, gate.weight, up.weight, down.weight, *scales, False)
        )


def weigh(device: Device, column: int) -> PairOp:
    index = device.number(column, "int32", rank=1)
    return lambda x, weights: paddle.multiply(x, paddle.index_select(weights, index, axis=1))


def pack_gate_up(spec: MlpSpec, width: int) -> Array:
    """The gate and up weights side by side: [H, 2 * width]. Columns of zeros add nothing."""
    assert spec.gate
    real, hidden = spec.up.shape
    packed = np.zeros((hidden, 2, width), np.uint16, like=spec.up.weight)
    packed[:, 0, :real] = bfloat16(spec.gate.widened()).T
    packed[:, 1, :real] = bfloat16(spec.up.widened()).T
    return packed.reshape(hidden, -1)
