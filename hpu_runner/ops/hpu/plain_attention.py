"""Attention from ordinary kernels, in float32, for what the vendor's fused op cannot do.

That op always applies the output projection, and has only ever been given one mask for all heads.
Here the scores are held whole. A tile has B segments of S queries, each against K keys.
Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.hpu.tiles import TileInputs


def plain_attention(
    queries: Tensor,  # [B, S, Nq, D]
    keys_values: Tensor,  # [2, B, K, Nk, D]
    bias: Tensor,  # from `score_bias`
    scale: float,
) -> Tensor:
    """-> [B * S, Nq * D]"""
    segments, count, heads, size = queries.shape
    _, _, length, kv_heads, _ = keys_values.shape
    lanes = segments * kv_heads

    # Cast first: the queries are a view, and a view's offset is part of the recipe that copies it.
    by_head = _swap(queries.cast("float32")).reshape([lanes, -1, size])
    cached = _swap(keys_values.reshape([-1, length, kv_heads, size])).cast("float32")
    cached = cached.reshape([2 * lanes, length, size])
    scores = paddle.matmul(by_head, cached[:lanes], transpose_y=True)
    if scale != 1:
        scores = paddle.scale(scores, scale)
    scores = paddle.add(scores.reshape([segments, heads, -1]), bias).reshape(scores.shape)
    weights = paddle.nn.functional.softmax(scores, axis=-1)
    mixed = paddle.matmul(weights, cached[lanes:]).cast("bfloat16")
    return _swap(mixed.reshape([segments, heads, count, size])).reshape([segments * count, -1])


def _swap(x: Tensor) -> Tensor:
    """[a, b, c, d] -> [a, c, b, d]"""
    return x.transpose([0, 2, 1, 3]).contiguous()


def score_bias(device: Device, mask: Tensor, table: Tensor | None, tile: TileInputs) -> Tensor:
    """What is added to the scores: [B, Nq or 1, S * K].

    `mask` has B * S * K values. `table` [Nq, 2 * M + 1] is a bias for each head and distance.
    """
    segments = tile.shape.segments
    mask = mask.reshape([segments, 1, -1]).cast("float32")
    if table is None:
        return mask
    last, length = table.shape[1] - 1, mask.shape[2] // tile.shape.queries
    origin = paddle.subtract(tile.own_keys.tensor, device.number(last // 2, "int32"))
    column = paddle.subtract(device.arange(length).reshape([1, length]), origin)
    column = paddle.maximum(column, device.number(0, "int32"))
    column = paddle.minimum(column, device.number(last, "int32"))
    bias = paddle.index_select(table, column.reshape([-1]), axis=1)
    if segments > 1:
        bias = _swap(bias.reshape([1, table.shape[0], segments, -1]))
    return paddle.add(bias.reshape([segments, table.shape[0], -1]), mask)
