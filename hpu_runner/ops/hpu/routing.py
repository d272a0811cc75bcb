"""A router from ordinary kernels, in float32. T: tokens. E: experts. G: groups. k: `top_k`."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.specs import ExpertGroups, RouteSpec

_CLOSED = 2.0**20  # taken off the scores of a group that is left out
_LEAST_SUM = 1e-20  # keeps shares that all round to zero from making NaN


class Route:
    """The contract's `route`, and its choice in the form that the vendor's experts take."""

    def __init__(self, device: Device, spec: RouteSpec) -> None:
        self._device, self._count = device, len(spec.router)
        self._router = device.put(spec.router.T.astype(np.float32))
        self._logit_bias, self._routing_bias = (
            None if bias is None else device.put(bias.astype(np.float32)[None])
            for bias in (spec.logit_bias, spec.routing_bias)
        )
        functions = paddle.nn.functional
        self._scoring = functions.sigmoid if spec.scoring == "sigmoid" else functions.softmax
        self._top_k, self._groups = spec.top_k, spec.groups
        self._normalize, self._scale = spec.normalize, spec.weight_scale

    def __call__(self, x: Tensor) -> Tensor:
        """[T, H] -> weights [T, E]"""
        shares, scores = self._shares_and_scores(x)
        return self._weights(paddle.multiply(shares, self._is_among_best(scores, self._top_k)))

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[T, H] -> the chosen experts [T, k] int32, and their weights [T, k]."""
        shares, scores = self._shares_and_scores(x)
        best, experts = paddle.topk(scores, self._top_k, axis=1)
        if scores is not shares:
            best = paddle.index_sample(shares, experts)
        return experts, self._weights(best)

    def _shares_and_scores(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = paddle.matmul(x.cast("float32"), self._router)
        if self._logit_bias is not None:
            logits = paddle.add(logits, self._logit_bias)
        scores = shares = self._scoring(logits)
        if self._routing_bias is not None:
            scores = paddle.add(scores, self._routing_bias)
        return shares, self._in_best_groups(scores, self._groups) if self._groups else scores

    def _in_best_groups(self, scores: Tensor, groups: ExpertGroups) -> Tensor:
        """`scores`, with those of the other groups far below the rest."""
        by_group = scores.reshape([-1, self._count // groups.total])  # [T * G, E / G]
        if groups.judges == 1:
            judged = paddle.max(by_group, axis=1)
        else:
            judged = paddle.sum(paddle.topk(by_group, groups.judges, axis=1)[0], axis=1)
        kept = self._is_among_best(judged.reshape([-1, groups.total]), groups.kept)
        penalty = paddle.scale(kept.reshape([-1, 1]), _CLOSED, -_CLOSED)
        return paddle.add(by_group, penalty).reshape(scores.shape)

    def _is_among_best(self, scores: Tensor, count: int) -> Tensor:
        """1 for each row's `count` best, and 0 for the rest."""
        best = paddle.topk(scores, count, axis=1)[1].reshape([-1, count, 1])
        columns = self._device.arange(scores.shape[1]).reshape([1, 1, -1])
        return paddle.sum(paddle.equal(best, columns).cast("float32"), axis=1)

    def _weights(self, chosen_shares: Tensor) -> Tensor:
        if self._normalize:
            total = paddle.sum(chosen_shares, axis=1, keepdim=True)
            divisor = paddle.scale(total, 1 / self._scale, _LEAST_SUM / self._scale)
            return paddle.divide(chosen_shares, divisor).cast("bfloat16")
        if self._scale != 1:
            chosen_shares = paddle.scale(chosen_shares, self._scale)
        return chosen_shares.cast("bfloat16")
