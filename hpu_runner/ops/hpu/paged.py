"""Decode from ordinary kernels, over the decode op's flat block list.

Each entry of the list is scored against its own row alone, so the work is that of the blocks read.
n: rows. W: entries in a strip. Z: block size. Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.inputs import PartInputs
from hpu_runner.ops.hpu.layers import Linear
from hpu_runner.ops.hpu.plain_attention import by_lane
from hpu_runner.ops.hpu.scoring import Scoring
from hpu_runner.ops.hpu.strips import BlockStrip
from hpu_runner.ops.specs import AttendSpec

# Stands in for the sink of an op that has none, so that a row with no keys in a strip gets zeros.
_NO_SINK = -(2.0**100)


class PagedAttention:
    """A decode part's causal attention. With `output`, through that weight, but not its bias."""

    def __init__(
        self, spec: AttendSpec, cache: Cache, scoring: Scoring, output: Linear | None
    ) -> None:
        self._device, self._cache, self._layer = cache.device, cache, spec.cache_layer
        self._group = spec.cache_group
        self._window, self._scoring, self._output = spec.window, scoring, output

    def request(self, part: PartInputs) -> list[object]:
        return [strip.read_index for strip in part.block_strips(self._window)]

    def __call__(self, queries: Tensor, part: PartInputs) -> Tensor:
        """[n, Nq, D] -> [n, Nq * D], or [n, H]"""
        scaled = self._scoring.scaled(queries)
        mixed, *others = (self._attend(scaled, strip) for strip in part.block_strips(self._window))
        for other in others:  # a row's blocks are all in one strip
            mixed = paddle.add(mixed, other)
        if self._device.first_time(("sum of strips", *mixed.shape)):  # warmup never fills a second
            paddle.add(mixed, scaled)
        heads = self._scoring.values_of(mixed)
        return heads if self._output is None else heads @ self._output.weight

    def _attend(self, queries: Tensor, strip: BlockStrip) -> Tensor:
        """[n, Nq, D] -> the same. Rows and entries meet through products with the mapping."""
        rows, heads, size = queries.shape
        _, _, mapping, bias = strip.arguments
        entries, sinks = mapping.shape[0], self._scoring.sinks
        sinks = self._device.number(_NO_SINK, "bfloat16") if sinks is None else sinks

        def by_row(x: Tensor) -> Tensor:
            summed: Tensor = paddle.matmul(mapping, x.reshape([entries, -1]), transpose_x=True)
            return summed

        kept = self._cache.read(self._layer, strip.read_index.tensor, entries)
        keys, values = by_lane(self._cache.widened(self._group, self._layer, kept))
        own = paddle.matmul(mapping, queries.reshape([rows, -1]))
        scores = self._scoring.scores(own.reshape([keys.shape[0], -1, size]), keys)
        scores = paddle.add(scores.reshape([entries, heads, -1]), bias.reshape([entries, 1, -1]))

        peaks = paddle.max(scores, axis=2).reshape([entries, 1, heads])
        peaks = paddle.maximum(paddle.max(paddle.add(peaks, strip.membership), axis=0), sinks)
        scores = paddle.subtract(scores, paddle.matmul(mapping, peaks).reshape([entries, heads, 1]))
        weights = paddle.exp(scores)  # [W, Nq, Z]
        mixed = paddle.matmul(weights.reshape([keys.shape[0], -1, keys.shape[1]]), values)
        totals = paddle.add(by_row(weights.sum(axis=2)), paddle.exp(paddle.subtract(sinks, peaks)))
        return paddle.divide(by_row(mixed).reshape(queries.shape), totals.reshape([rows, heads, 1]))
