"""Kernels that read or write through a tensor of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from hpu_runner.ops.sim.arrays import BOOL, F8, FLOATS, I32, I64, Array, wide
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.checks import check_index, refuse
from hpu_runner.ops.sim.figures import SMALLEST_GATHER
from hpu_runner.ops.sim.kernels.dispatch import Arg, kernel, not_simulated
from hpu_runner.ops.sim.prices import Work


def _gathering(result: Array, x: Array, index: Array, axis: float) -> Work:
    """It reads only the pieces that it takes, and a small piece costs as much as a larger."""
    piece = math.prod(x.shape[int(axis) % x.ndim + 1 :]) * x.itemsize
    read = result.nbytes // piece * max(piece, SMALLEST_GATHER)
    return Work(moved=read + index.nbytes + result.nbytes)


def _looking_up(result: Array, ids: Array, table: Array, _: int) -> Work:
    return _gathering(result, table, ids, 0)


def _sampling(result: Array, x: Array, index: Array) -> Work:
    return _gathering(result, x, index, 1)


@kernel("index_select", (*FLOATS, F8, I32, I64), Arg.DATA, Arg.OTHER, Arg.INT, work=_gathering)
@kernel("gather", FLOATS, Arg.DATA, Arg.OTHER, Arg.SCALAR, work=_gathering)
def index_select(x: Array, index: Array, axis: float) -> Array:
    check_index("the index", index, x.shape[int(axis)])
    return x.take(index, int(axis))


@kernel("embedding", FLOATS, Arg.OTHER, Arg.DATA, Arg.INT, work=_looking_up)
def embedding(ids: Array, table: Array, ignored_padding_id: int) -> Array:
    return index_select(table, ids, 0)


@kernel("index_sample", (*FLOATS, I32, I64), Arg.DATA, Arg.INDEX, work=_sampling)
def index_sample(x: Array, index: Array) -> Array:
    check_index("the index", index, x.shape[1])
    return np.take_along_axis(x, index, 1)


@kernel("index_put", (*FLOATS, I32, I64, BOOL), Arg.DATA, Arg.INDICES, Arg.DATA, Arg.BOOL)
def index_put(x: Array, indices: Sequence[Array], values: Array, accumulate: bool) -> Array:
    if accumulate:
        refuse("it cannot accumulate")
    indexed, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    for index, size in zip(indices, indexed, strict=True):
        check_index("an index", index, size)
        if values.shape != (*index.shape, *rest):
            refuse("it broadcasts neither its indices nor its values")
    Card.in_use.check_writes(x, np.ravel_multi_index(tuple(indices), indexed), int(np.prod(rest)))
    result = x.copy()
    result[tuple(indices)] = values
    return result


@kernel("scatter", (*FLOATS, I32), Arg.DATA, Arg.OTHER, Arg.DATA, Arg.BOOL)
def scatter(x: Array, index: Array, updates: Array, overwrite: bool) -> Array:
    if index.ndim != 1:
        refuse("its index must have rank 1")
    if overwrite:
        return index_put(x, [index], updates, accumulate=False)
    check_index("the index", index, len(x))
    result = wide(x).copy()
    result[index] = 0
    np.add.at(result, index, wide(updates))
    return result.astype(x.dtype)


not_simulated("gather_nd", (*FLOATS, I32, BOOL), inputs=2)
