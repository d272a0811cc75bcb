"""Draw a token from each row of [R, V] logits, with the host's noise and registered kernels only.

The plugin has no sort, and its own sampler takes neither a seed, top-k nor min-p. Here every
filter becomes one floor on the scaled logits, so the order of ties in `topk` never matters.
Indices are float32, which is exact up to 2 ** 24.
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.sampling import SamplingMeta
from hpu_runner.ops.hpu.device import Array, Device, Field, Packet

CANDIDATES = 4096  # top-k and top-p keep at most this many of the likeliest tokens
_GROUP = 256  # the running sum goes over groups, then within one, and so loses no small weight
_BELOW_ONE = 1 - 2.0**-22  # times a float32, still rounds to less than it


class Draw:
    """One step's temperatures, filters and noise, and the kernels that apply them."""

    def __init__(self, packet: Packet, meta: SamplingMeta) -> None:
        def column(values: Array) -> Field:
            return packet.floats(values[:, None])

        def filter_of(values: Array, used: Array) -> tuple[Field, Field] | None:
            """The values, and a ceiling on their floor that turns it off for the other rows."""
            used &= ~greedy
            return (column(values), column(np.where(used, 0, -np.inf))) if used.any() else None

        # A greedy row keeps its largest logits alone, and takes the first of them.
        greedy = meta.temperature == 0
        self._device = packet.device
        self._sharpness = column(1 / np.where(greedy, 1, np.maximum(meta.temperature, 1e-30)))
        self._noise = column(np.where(greedy, 0, np.minimum(meta.noise, _BELOW_ONE)))
        with np.errstate(divide="ignore"):
            self._floor = column(np.where(greedy, 0, np.log(meta.min_p)))
        self._top_k = filter_of(np.maximum(meta.top_k - 1, 0), meta.top_k > 0)
        self._top_p = filter_of(meta.top_p, meta.top_p < 1)

    def tokens(self, logits: Tensor, largest: Tensor) -> Tensor:
        """[R, V], [R, 1] -> [R, 1]"""
        scaled = paddle.multiply(paddle.subtract(logits, largest), self._sharpness.tensor)
        weights, floor = paddle.exp(scaled), self._floor.tensor
        if self._top_k or self._top_p:
            best = paddle.topk(scaled, min(CANDIDATES, scaled.shape[1]), axis=1)[0]
            if self._top_k:
                floor = self._raised(floor, best, self._top_k[0].tensor, self._top_k[1])
            if self._top_p:
                total = paddle.sum(_kept(weights, scaled, floor), axis=1, keepdim=True)
                mass = paddle.multiply(total, self._top_p[0].tensor)
                last = count(paddle.less_than(_running_sum(paddle.exp(best)), mass))
                floor = self._raised(floor, best, last, self._top_p[1])
        return self._pick(_kept(weights, scaled, floor))

    def _raised(self, floor: Tensor, best: Tensor, rank: Tensor, ceiling: Field) -> Tensor:
        rank = paddle.minimum(rank, self._device.number(best.shape[1] - 1))
        cut = paddle.minimum(take(self._device, best, rank), ceiling.tensor)
        raised: Tensor = paddle.maximum(floor, cut)
        return raised

    def _pick(self, weights: Tensor) -> Tensor:
        device = self._device
        rows, vocab = weights.shape
        if spare := -vocab % _GROUP:
            weights = paddle.concat([weights, device.padding(rows, spare)], axis=1)
        groups = weights.reshape([rows, -1, _GROUP])

        running = _running_sum(paddle.sum(groups, axis=2))
        target = paddle.multiply(_largest(running), self._noise.tensor)
        passed = paddle.less_equal(running, target).cast("float32")
        group = paddle.sum(passed, axis=1, keepdim=True)
        target = paddle.subtract(target, _largest(paddle.multiply(running, passed)))

        running = _running_sum(take(device, groups, group))
        # The two sums round differently; the target must still fall inside this group.
        target = paddle.minimum(target, paddle.scale(_largest(running), _BELOW_ONE))
        token = paddle.add(paddle.scale(group, _GROUP), count(paddle.less_equal(running, target)))
        in_range: Tensor = paddle.minimum(token, device.number(vocab - 1))  # if the row has failed
        return in_range


def take(device: Device, x: Tensor, column: Tensor) -> Tensor:
    """x[r, column[r]] for each r: [R, n] -> [R, 1], or [R, n, m] -> [R, m]."""
    rows, width = x.shape[:2]
    index = paddle.add(column.reshape([rows]).cast("int32"), device.arange(rows, step=width))
    return paddle.index_select(x.reshape([rows * width, -1]), index)


def count(condition: Tensor) -> Tensor:
    """[R, n] bool -> [R, 1]"""
    return paddle.sum(condition.cast("float32"), axis=1, keepdim=True)


def _largest(x: Tensor) -> Tensor:
    return paddle.max(x, axis=1, keepdim=True)


def _kept(weights: Tensor, scaled: Tensor, floor: Tensor) -> Tensor:
    return weights * paddle.greater_equal(scaled, floor).cast("float32")


def _running_sum(x: Tensor) -> Tensor:
    # The kernel hands Paddle's axis number to Synapse, which counts from the other end. The
    # middle one of three is the same either way.
    return paddle.cumsum(x.reshape([*x.shape, 1]), axis=1).reshape(x.shape)
