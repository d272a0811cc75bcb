"""The ops that treat each head on its own. T: tokens."""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.ops.contract import RowOp
from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.hpu.plain_attention import swap
from hpu_runner.ops.specs import Weights


def head_linear(device: Device, weights: Weights) -> RowOp:
    heads, weight = len(weights), device.weight(weights)

    def project(x: Tensor) -> Tensor:
        tokens = x.shape[0]
        by_head = swap(x.reshape([1, tokens, heads, -1])).reshape([heads, tokens, -1])
        y = paddle.matmul(by_head, weight, transpose_y=True)
        return swap(y.reshape([1, heads, tokens, -1])).reshape([tokens, -1])

    return project


def join_heads(heads: int, first: Tensor, second: Tensor) -> Tensor:
    tokens = first.shape[0]
    parts = [x.reshape([tokens * heads, -1]) for x in (first, second)]
    return paddle.concat(parts, axis=1).reshape([tokens, -1])
