"""Times ops on a card, to replace the figures that the simulator assumes.

Most figures are the difference of two timings, in which the fixed costs cancel.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.errors import ConfigError
from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.hpu.qkv import EPSILON, NEOX_STYLE, TRANSPOSE
from hpu_runner.ops.sim.figures import FILE_VERSION, GAUDI2, SHARES_OF_A_PEAK
from hpu_runner.ops.sim.plugin import DEVICE_TYPE as SIMULATED

Work = Callable[[], object]

_RUNS = 5  # of each timing, whose median counts
_SMALL_LAUNCHES = 100
_HEADS, _KV_HEADS, _HEAD_DIM, _BLOCK_SIZE = 32, 8, 128, 128  # as in Llama-3.1-8B
_HIDDEN = _HEADS * _HEAD_DIM
_SIDE = 8192  # of the large matrices
_PEAK_FLOPS, _BANDWIDTH = GAUDI2["peak_flops"].central, GAUDI2["memory_bandwidth"].central


def save_figures(device: Device, path: Path, versions: Mapping[str, str]) -> dict[str, float]:
    """Measure by the wall clock, and write the file that `estimate --figures` reads."""
    if device.place.get_device_type() == SIMULATED:
        raise ConfigError("a simulated card's times are no measurement")
    figures = measure(device, perf_counter)
    content = {"version": FILE_VERSION, "measured_with": versions, "figures": figures}
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return figures


def measure(device: Device, clock: Callable[[], float]) -> dict[str, float]:
    """Leaves out those of collectives, and any that noise or a failed launch made impossible."""
    timer = _Timer(device, clock)
    figures = _launches(timer)
    figures |= _copies(timer, figures) | _products(timer) | _prefill_attention(timer)
    figures |= _decode_attention(timer, figures["memory_share"]) | _compilation(timer)
    return {
        name: value
        for name, value in figures.items()
        if 0 < value < math.inf and (value <= 1 or name not in SHARES_OF_A_PEAK)
    }


class _Timer:
    """Makes tensors on a card, and times calls on them."""

    def __init__(self, device: Device, clock: Callable[[], float]) -> None:
        self.device, self._clock = device, clock

    def zeros(self, *shape: int, dtype: Any = "bfloat16") -> Tensor:
        return paddle.full(shape, 0, dtype, device=self.device.place)

    def once(self, work: Work, *, wait: bool = True) -> float:
        """Seconds on an idle card, until the work is done or, without `wait`, handed over."""
        self.device.wait()
        began = self._clock()
        _kept = work()
        if wait:
            self.device.wait()
        return self._clock() - began

    def __call__(self, work: Work, *, wait: bool = True) -> float:
        work()  # compiles it
        return median(self.once(work, wait=wait) for _ in range(_RUNS))

    def added(self, make: Callable[[int], Work], size: int) -> float:
        """How much longer work of twice `size` takes than work of `size`."""
        return self(make(2 * size)) - self(make(size))


def _ratio(a: float, b: float) -> float:
    return a / b if b > 0 else math.nan


def _launches(timer: _Timer) -> dict[str, float]:
    small = timer.zeros(1, 64), timer.zeros(1, 64)
    large = timer.zeros(_SIDE, _SIDE), timer.zeros(_SIDE, _SIDE)
    stream = paddle.device.current_stream(timer.device.place)

    def many(count: int = _SMALL_LAUNCHES) -> None:
        for _ in range(count):
            paddle.add(*small)

    def hand_over(count: int) -> None:
        many(count)
        stream.record_event()  # returns once the launch queue is empty

    def backlog(count: int) -> None:  # behind these products, only the card's own pace shows
        for _ in range(16):
            paddle.matmul(*large)
        many(count)

    few, more = (timer(partial(hand_over, n * _SMALL_LAUNCHES), wait=False) for n in (1, 2))
    launched = timer.added(lambda count: partial(backlog, count), _SMALL_LAUNCHES)
    figures = {
        "call_seconds": timer(many, wait=False) / _SMALL_LAUNCHES,
        "queue_seconds": (more - few) / _SMALL_LAUNCHES,  # or the host's pace, if slower
        "launch_seconds": launched / _SMALL_LAUNCHES,
    }
    return figures | {"wake_seconds": timer(partial(many, 1)) - sum(figures.values())}


def _copies(timer: _Timer, known: Mapping[str, float]) -> dict[str, float]:
    def upload(size: int) -> Work:
        return partial(timer.device.put, np.ones(size // 4, np.int32))

    size = 16 << 20
    return {
        "copy_bandwidth": _ratio(size, timer.added(upload, size)),
        "copy_seconds": timer(upload(4), wait=False)
        - known["call_seconds"]
        - known["wake_seconds"],
    }


def _products(timer: _Timer) -> dict[str, float]:
    def product(rows: int, outputs: int) -> Work:
        return partial(paddle.matmul, timer.zeros(rows, _SIDE), timer.zeros(_SIDE, outputs))

    arithmetic = timer.added(lambda rows: product(rows, _SIDE), _SIDE)
    reading = timer.added(lambda outputs: product(1, outputs), 8 * _SIDE)
    return {
        "flops_share": _ratio(2 * _SIDE**3 / _PEAK_FLOPS, arithmetic),
        "memory_share": _ratio(2 * 8 * _SIDE**2 / _BANDWIDTH, reading),
    }


def _attention(timer: _Timer, queries: int, keys: int, *, causal: bool = False) -> Work:
    """With a narrow output projection, which then takes next to no time."""
    return partial(
        timer.device.vendor.fused_sdpa_proj_t,
        timer.zeros(1, queries, _HEADS, _HEAD_DIM),
        timer.zeros(2, 1, keys, _KV_HEADS, _HEAD_DIM),
        None if causal else timer.zeros(1, 1, 1, queries, keys),
        None, timer.zeros(_HIDDEN, _HEAD_DIM), _HEAD_DIM**-0.5, causal, 0,
    )  # fmt: skip


def _prefill_attention(timer: _Timer) -> dict[str, float]:
    tokens = 2048
    masked = timer.added(partial(_attention, timer, tokens), tokens)
    causal = timer.added(lambda size: _attention(timer, size, size, causal=True), tokens)
    return {
        "score_seconds": masked / (_HEADS * tokens**2),
        "causal_share": _ratio(causal / 3, masked),  # a square of twice the side adds three
    }


def _decode_attention(timer: _Timer, memory_share: float) -> dict[str, float]:
    rows, blocks = 8, 1024
    keys, values = (timer.zeros(2 * blocks, _BLOCK_SIZE, _KV_HEADS, _HEAD_DIM) for _ in range(2))

    def ints(array: Any) -> Tensor:
        return timer.device.put(np.asarray(array, np.int32))

    def decode(count: int) -> Work:
        groups = np.arange(count) * rows // count
        return partial(
            timer.device.vendor.fused_block_attention,
            timer.zeros(rows, _HIDDEN), timer.zeros(2, rows, 1, _HEAD_DIM), keys, values,
            ints(groups), ints(range(count)), timer.device.weight(np.eye(rows)[groups]),
            timer.zeros(count, _BLOCK_SIZE), ints(range(rows)), ints([0] * rows),
            timer.zeros(_HIDDEN, _HIDDEN + 2 * _KV_HEADS * _HEAD_DIM), None,
            timer.zeros(_HIDDEN, _HIDDEN), *[None] * 10,  # no norms, and no scales
            _HEAD_DIM, _HEADS, _HEAD_DIM**-0.5, TRANSPOSE, NEOX_STYLE, EPSILON,
        )  # fmt: skip

    moved = timer.added(decode, blocks) * memory_share * _BANDWIDTH / blocks
    mapping = 2 * 2 * _HIDDEN  # a block's query on its way in, and its result on its way out
    return {"block_moves": (moved - mapping) / (2 * 2 * _BLOCK_SIZE * _KV_HEADS * _HEAD_DIM)}


def _compilation(timer: _Timer) -> dict[str, float]:
    """The mean over one fused op and three ordinary ones, at sizes that nothing else has."""

    def recipes(size: int) -> list[Work]:
        x, y, weight = (timer.zeros(rows, _HIDDEN) for rows in (size, size, _HIDDEN))
        plain = [partial(paddle.matmul, x, weight), partial(paddle.add, x, y)]
        return [_attention(timer, size, 3 * size), *plain, partial(paddle.multiply, x, y)]

    works = list(itertools.chain(*map(recipes, (131, 263, 521))))
    extra = sum(timer.once(work) - timer.once(work) for work in works)
    return {"compile_seconds": extra / len(works)}
