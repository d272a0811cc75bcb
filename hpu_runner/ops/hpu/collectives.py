"""Ops across ranks. No fused op communicates, and the plugin has no all-to-all."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.contract import RowOp
from hpu_runner.ops.groups import Group
from hpu_runner.ops.hpu.device import Device


def all_reduce(group: Group) -> RowOp:
    def summed(x: Tensor) -> Tensor:
        group.all_reduce(x)
        return x

    return summed


def across_ranks(op: RowOp, data: Group, world: Group) -> RowOp:
    def shared(x: Tensor) -> Tensor:
        everyone, count = op(data.all_gather(x)), x.shape[0]
        world.all_reduce(everyone)
        return everyone[data.rank * count : (data.rank + 1) * count]

    return shared


def gather_vocab(device: Device, group: Group, vocab_size: int) -> RowOp:
    def joined(logits: Tensor) -> Tensor:
        rows = logits.shape[0]
        by_row = device.constant(
            ("shards by row", group.size, rows),
            lambda: np.arange(group.size * rows, dtype=np.int32).reshape(-1, rows).T.flatten(),
        )
        whole = paddle.index_select(group.all_gather(logits), by_row).reshape([rows, -1])
        if whole.shape[1] == vocab_size:
            return whole
        return paddle.index_select(whole, device.arange(vocab_size), axis=1)

    return joined
