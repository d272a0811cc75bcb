"""Attention from ordinary kernels, in float32, for what the vendor's fused op cannot do.

That op always applies the output projection, and has only ever been given one mask for all heads.
Here the scores are held whole. n: queries. K: keys. Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.hpu.inputs import PartInputs


def plain_attention(
    device: Device,
    queries: Tensor,  # [1, n, Nq, D]
    keys_values: Tensor,  # [2, 1, K, Nk, D]
    mask: Tensor,  # n * K values
    table: Tensor | None,  # [Nq, 2 * M + 1]: a bias for each head and distance
    part: PartInputs,
    scale: float,
) -> Tensor:
    """One part's attention over one strip of keys: [n, Nq * D]."""
    _, count, heads, size = queries.shape
    _, _, length, kv_heads, _ = keys_values.shape
    bias = part.once((id(table), id(mask)), lambda: _bias(device, table, mask, part, length))

    by_head = _swap(queries).cast("float32").reshape([kv_heads, -1, size])
    cached = _swap(keys_values.reshape([2, length, kv_heads, size])).cast("float32")
    cached = cached.reshape([2 * kv_heads, length, size])
    scores = paddle.matmul(by_head, cached[:kv_heads], transpose_y=True)
    if scale != 1:
        scores = paddle.scale(scores, scale)
    scores = paddle.add(scores.reshape([heads, -1]), bias).reshape(scores.shape)
    weights = paddle.nn.functional.softmax(scores, axis=-1)
    mixed = paddle.matmul(weights, cached[kv_heads:]).cast("bfloat16")
    return _swap(mixed.reshape([1, heads, count, size])).reshape([count, -1])


def _swap(x: Tensor) -> Tensor:
    """[a, b, c, d] -> [a, c, b, d]"""
    return x.transpose([0, 2, 1, 3]).contiguous()


def _bias(
    device: Device, table: Tensor | None, mask: Tensor, part: PartInputs, length: int
) -> Tensor:
    """What is added to the scores, the mask included: [Nq or 1, n * K]."""
    mask = mask.reshape([1, -1]).cast("float32")
    if table is None:
        return mask
    last = table.shape[1] - 1
    origin = paddle.subtract(part.own_keys.tensor, device.number(last // 2, "int32"))
    column = paddle.subtract(device.arange(length).reshape([1, length]), origin)
    column = paddle.maximum(column, device.number(0, "int32"))
    column = paddle.minimum(column, device.number(last, "int32"))
    bias = paddle.index_select(table, column.reshape([-1]), axis=1)
    return paddle.add(bias, mask)
