"""Attention from ordinary kernels, for what the vendor's fused op cannot do.

That op always applies the output projection, and has only ever been given one mask for all heads.
Here the scores are held whole. A tile has B segments of S queries, each against K keys.
Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.hpu.scoring import Scoring
from hpu_runner.ops.hpu.tiles import TileInputs


def plain_attention(
    queries: Tensor,  # [B, S, Nq, D]
    cached: Tensor,  # [2 or 1, B, K, Nk, D]
    bias: Tensor,  # from `score_bias`
    scoring: Scoring,
) -> Tensor:
    """-> [B * S, Nq * D or L]"""
    segments, count, heads, size = queries.shape
    keys, values = by_lane(cached.cast("float32") if scoring.is_wide else cached)
    lanes, length, _ = keys.shape

    scores = scoring.scores(swap(scoring.scaled(queries)).reshape([lanes, -1, size]), keys)
    scores = paddle.add(scores.reshape([segments, heads, -1]), bias).reshape([lanes, -1, length])
    weights = paddle.nn.functional.softmax(scores, axis=-1)
    mixed = paddle.matmul(weights, values).reshape([segments, heads, count, size])
    if scoring.sinks is not None:
        # A sink weighs exp(sink - score) times as much as any one key, such as the heaviest.
        score, weight = (
            paddle.max(x, axis=2).reshape([segments, heads, count, 1]) for x in (scores, weights)
        )
        sinks = scoring.sinks.reshape([1, heads, 1, 1]).cast(score.dtype)
        sunk = paddle.multiply(paddle.exp(paddle.subtract(sinks, score)), weight)
        mixed = paddle.divide(mixed, paddle.scale(sunk, bias=1.0))
    mixed = mixed.cast("bfloat16") if scoring.is_wide else mixed
    return scoring.values_of(swap(mixed).reshape([segments * count, heads, size]))


def by_lane(cached: Tensor) -> tuple[Tensor, Tensor]:
    """[2 or 1, B, K, Nk, D] -> keys and values, [B * Nk, K, D] each. Latents are both."""
    _, segments, length, kv_heads, size = cached.shape
    lanes = swap(cached.reshape([-1, length, kv_heads, size])).reshape([-1, length, size])
    count = segments * kv_heads
    return lanes[:count], lanes[lanes.shape[0] - count :]


def swap(x: Tensor) -> Tensor:
    """[a, b, c, d] -> [a, c, b, d]"""
    a, b, c, d = x.shape
    return x.reshape([a, c, b, d]) if 1 in (b, c) else x.transpose([0, 2, 1, 3]).contiguous()


def score_bias(device: Device, mask: Tensor, table: Tensor | None, tile: TileInputs) -> Tensor:
    """What is added to the scores: [B, Nq or 1, S * K].

    `mask` has B * S * K values. `table` [Nq, 2 * M + 1] is a bias for each head and distance.
    """
    segments = tile.shape.segments
    mask = mask.reshape([segments, 1, -1])
    if table is None:
        return mask
    last, length = table.shape[1] - 1, mask.shape[2] // tile.shape.queries
    origin = paddle.subtract(tile.own_keys.tensor, device.number(last // 2, "int32"))
    column = paddle.subtract(device.arange(length).reshape([1, length]), origin)
    column = paddle.maximum(column, device.number(0, "int32"))
    column = paddle.minimum(column, device.number(last, "int32"))
    bias = paddle.index_select(table, column.reshape([-1]), axis=1)
    if segments > 1:
        bias = swap(bias.reshape([1, table.shape[0], segments, -1]))
    return paddle.add(bias.reshape([segments, table.shape[0], -1]), mask.cast("float32"))
