"""Experts that the vendor's ops cannot express, as one wide MLP of ordinary kernels.

No shape may depend on the routing. So every expert runs on every token, in a number of launches
that does not grow with the experts. For a few tokens it is cheaper to copy out the chosen ones.
T: tokens. H: hidden size. I: an expert's width. L: experts on this rank. k: `top_k`.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.contract import PairOp
from hpu_runner.ops.hpu.device import Device, bfloat16
from hpu_runner.ops.specs import ExpertsSpec, Weights

_MOVES = 3  # weights that are copied out are read, written, and read again


class StackedExperts:
    """Gated experts of one kind, under weights [T, E]. `gate` joins a gate and what it gates."""

    def __init__(self, device: Device, spec: ExpertsSpec, gate: PairOp) -> None:
        experts, self._gate = spec.experts, gate
        self._held, (self._width, self._hidden) = len(experts), experts[0].up.shape
        self._top_k = min(spec.top_k, self._held)
        self._columns = None
        if self._held < len(spec.router):
            self._columns = device.put(np.arange(self._held, dtype=np.int32) + spec.first_expert)

        def stack(parts: Sequence[Weights | None]) -> Tensor:
            return device.put(np.stack([bfloat16(part) for part in parts if part is not None]))

        gates, ups = [mlp.gate for mlp in experts if mlp.gate], [mlp.up for mlp in experts]
        # Matrices are [L, I, H], so that any number of them make one. Biases are [L, I] or [L, H].
        self._inward = [
            (
                stack([each.widened() for each in side]),
                None if side[0].bias is None else stack([each.bias for each in side]),
            )
            for side in (gates, ups)
        ]
        self._down = stack([mlp.down.widened().T for mlp in experts])
        biases = [mlp.down.bias for mlp in experts]
        self._down_bias = None if biases[0] is None else stack(biases)

    @property
    def most_copied(self) -> int:
        """The most bytes of weights that are held as a copy at once."""
        return self._held // _MOVES * self._width * self._hidden * 2

    def __call__(self, x: Tensor, weights: Tensor) -> Tensor:
        if self._columns is not None:
            weights = paddle.index_select(weights, self._columns, axis=1)
        if _MOVES * x.shape[0] * self._top_k < self._held:
            best, chosen = paddle.topk(weights, self._top_k, axis=1)
            y = self._mlp(x.reshape([-1, 1, self._hidden]), best, chosen.reshape([-1]))
        else:
            y = self._mlp(x, weights, None)
        y = y.reshape(x.shape)
        return y if self._down_bias is None else paddle.add(y, weights.matmul(self._down_bias))

    def _mlp(self, x: Tensor, weights: Tensor, chosen: Tensor | None) -> Tensor:
        """x [T, H] through all experts, or x [T, 1, H] through each token's of `chosen` [T * k]."""
        batch, count = x.shape[:-2], weights.shape[1]

        def joined(stack: Tensor, *shape: int) -> Tensor:
            own = stack if chosen is None else paddle.index_select(stack, chosen)
            return own.reshape([*batch, *shape])

        def inward(matrices: Tensor, biases: Tensor | None) -> Tensor:
            y = paddle.matmul(x, joined(matrices, -1, self._hidden), transpose_y=True)
            y = y if biases is None else paddle.add(y, joined(biases, 1, -1))
            return y.reshape([-1, self._width])

        inner = self._gate(*(inward(*side) for side in self._inward))  # [T * count, I]
        inner = paddle.multiply(inner, weights.reshape([-1, 1]))
        inner = inner.reshape([*x.shape[:-1], count * self._width])
        result: Tensor = paddle.matmul(inner, joined(self._down, -1, self._hidden))
        return result
