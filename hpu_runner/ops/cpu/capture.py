"""A model's ops, recorded once and replayed natively, over a few buffers that they share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import TypeAlias, cast

from paddle import Tensor

from hpu_runner.forward_meta.meta import Floats, ForwardMeta, Ints
from hpu_runner.ops.contract import PassOp
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.cpu.launcher import HostOp, Instruction, Launcher, Value
from hpu_runner.ops.cpu.tensors import Results, empty, view

Segment: TypeAlias = Callable[[list[Floats], list[_native.Pass], Ints], None]
# These have read an input's value by the time that they write its place. Fewer buffers stay cached.
_IN_PLACE = (_native.Add, _native.AddNorm, _native.Attention, _native.Mlp)


class Captured:
    """A model's forward that records its ops at the first call, and replays them from then on."""

    def __init__(self, launcher: Launcher, forward: PassOp) -> None:
        self._launcher, self._forward = launcher, forward
        self._segments: list[Segment] = []
        self._widths: list[int] = []  # of the buffers; the first is the result
        self._storage: list[Floats] = []  # for the others, at the most tokens seen
        self._buffers: list[Floats] = []
        self._tokens = self._most_tokens = -1
        self._results = Results()

    def __call__(self, ids: Tensor, meta: ForwardMeta) -> Tensor:
        tokens = len(meta.positions)
        if tokens != self._tokens:
            if not self._segments:
                self._record(ids, meta)
            self._resize(tokens)
        result = self._results.take((tokens, self._widths[0]), self._launcher.step)
        self._buffers[0] = view(result)
        for segment in self._segments:
            segment(self._buffers, meta.device, view(ids))
        return result

    def _resize(self, tokens: int) -> None:
        if tokens > self._most_tokens:
            self._storage = [empty((tokens, width)) for width in self._widths[1:]]
            self._most_tokens = tokens
        self._buffers = [empty((0, 0)), *(buffer[:tokens] for buffer in self._storage)]
        self._tokens = tokens

    def _record(self, ids: Tensor, meta: ForwardMeta) -> None:
        tape: list[Instruction] = []
        self._launcher.tape = tape
        try:
            result = cast("Value", self._forward(ids, meta))
        finally:
            self._launcher.tape = None
        place, self._widths = _assign_buffers(tape, result)

        placed = [(op, [place[v] for v in ins], [place[v] for v in outs]) for op, ins, outs in tape]
        for native, run in groupby(placed, lambda entry: isinstance(entry[0], _native.Op)):
            if native:
                instructions = [(cast("_native.Op", op), ins, outs) for op, ins, outs in run]
                self._segments.append(_native.Program(self._launcher.machine, instructions).run)
            else:
                self._segments += [
                    partial(_call_host, cast("HostOp", op), ins + outs) for op, ins, outs in run
                ]


def _call_host(op: HostOp, places: list[int], buffers: list[Floats], *_: object) -> None:
    op(*(buffers[place] for place in places))


def _assign_buffers(tape: list[Instruction], result: Value) -> tuple[dict[Value, int], list[int]]:
    """Each value's buffer, which is free again after its last use, and each buffer's width."""
    last_use = {v: i for i, (_, inputs, outputs) in enumerate(tape) for v in inputs + outputs}
    place, widths = {result: 0}, [result.shape[1]]
    free: list[int] = []

    def release(values: list[Value], now: int) -> None:
        free.extend(sorted({place[value] for value in values if last_use[value] == now} - {0}))

    for i, (op, inputs, outputs) in enumerate(tape):
        in_place = isinstance(op, _IN_PLACE)
        release(inputs if in_place else [], i)
        for value in outputs:
            if value is result:
                continue
            fitting = [buffer for buffer in free if widths[buffer] == value.shape[1]]
            if fitting:
                place[value] = fitting[-1]
                free.remove(fitting[-1])
            else:
                place[value] = len(widths)
                widths.append(value.shape[1])
        release(outputs if in_place else inputs + outputs, i)
    return place, widths
