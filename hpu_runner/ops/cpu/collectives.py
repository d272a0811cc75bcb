"""Ops across ranks: the only ones that a captured model goes back to Python for."""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops.contract import RowOp
from hpu_runner.ops.cpu.launcher import Launcher
from hpu_runner.ops.cpu.layers import Layer
from hpu_runner.ops.cpu.tensors import view, wrap
from hpu_runner.ops.groups import Group


def all_reduce(launcher: Launcher, group: Group) -> RowOp:
    def summed(x: Floats, out: Floats) -> None:
        out[:] = _sum_over(group, wrap(x))

    return Layer(launcher, summed)


def across_ranks(launcher: Launcher, op: RowOp, data: Group, world: Group) -> RowOp:
    def shared(x: Floats, out: Floats) -> None:
        everyone = _sum_over(world, op(data.all_gather(wrap(x))))
        out[:] = np.split(everyone, data.size)[data.rank]

    return Layer(launcher, shared)


def gather_vocab(launcher: Launcher, group: Group, vocab_size: int) -> RowOp:
    def joined(x: Floats, out: Floats) -> None:
        shards = np.split(view(group.all_gather(wrap(x))), group.size)
        out[:] = np.hstack(shards)[:, :vocab_size]

    return Layer(launcher, joined, vocab_size)


def _sum_over(group: Group, x: Tensor) -> Floats:
    group.all_reduce(x)
    return x.numpy()  # not `view`, since Paddle may have given `x` other memory
