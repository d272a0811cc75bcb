"""Counts of the work done since warmup, and what the profiler is told of each step."""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal

from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.model_runner.checked import CheckedRequest
from hpu_runner.model_runner.drafts import Drafts
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.requests import RequestTable
from hpu_runner.ops.contract import Backend
from hpu_runner.profiling.facts import Joined, StepFacts

_KINDS: dict[tuple[bool, bool], Literal["prefill", "decode", "mixed", "idle"]] = {
    (True, False): "prefill",
    (False, True): "decode",
    (True, True): "mixed",
    (False, False): "idle",
}


def _kind(need: StepShape) -> Literal["prefill", "decode", "mixed", "idle"]:
    return _KINDS[need.prefill_tokens > 0, need.decode_rows > 0]


class Stopwatch:
    """Adds up the wall time spent inside `with`."""

    __slots__ = ("_began", "seconds")

    def __init__(self) -> None:
        self.seconds = self._began = 0.0

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._began


class Stats:
    """Totals since the last `restart`, which is the end of warmup."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.restart()

    def restart(self) -> None:
        self._device_before = dict(self._backend.counters() or {})
        self.on_device = Stopwatch()  # launching ops and waiting for them; the rest is host work
        self._steps = self._mixed = self._scheduled = self._padded = 0
        self._drafted = self._accepted = 0
        self.missed_shapes = 0  # steps that had to compile

    def count(self, prepared: PreparedStep, scheduled: int) -> None:
        if prepared.drafts:
            scheduled += prepared.drafts.total
        self._steps += 1
        self._mixed += _kind(prepared.need) == "mixed"
        self.missed_shapes += prepared.new_shape
        self._scheduled += scheduled
        self._padded -= scheduled
        for meta in prepared.step.passes.values():
            self._padded += len(meta.positions)

    def count_drafts(self, drafts: Drafts) -> None:
        self._drafted += drafts.total
        self._accepted += drafts.accepted

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {
            "steps": self._steps,
            "mixed_steps": self._mixed,
            "scheduled_tokens": self._scheduled,
            "padded_tokens": self._padded,
            "draft_tokens": self._drafted,
            "accepted_tokens": self._accepted,
        }
        if totals := self._backend.counters():
            since = {name: total - self._device_before[name] for name, total in totals.items()}
            report["device"] = {
                "recipes_in_warmup": self._device_before["recipes"],
                "recipes_after_warmup": since.pop("recipes"),
                **since,
            }
        return report


def count_joined(requests: Iterable[CheckedRequest]) -> Joined:
    prompt = cached = recomputed = 0
    for request in requests:
        if len(request.tokens) == request.num_prompt:
            prompt += request.num_prompt
            cached += request.num_computed
        else:  # its last token has never run. A beam joins with all the others computed
            recomputed += len(request.tokens) - 1 - request.num_computed
    return Joined(prompt, cached, recomputed)


def step_facts(prepared: PreparedStep, table: RequestTable) -> StepFacts:
    meta, drafts = prepared.step.meta, prepared.drafts
    prefill, decode = meta.prefill.blocks[0], meta.decode.blocks[0]
    outputs = list(chain(*prepared.outputs.values()))
    return StepFacts(
        kind=_kind(prepared.need),
        real=prepared.need,
        padded=meta.shape,
        output_rows=sum(len(owners.slots) for _, owners in outputs),
        padded_output_rows=sum(len(output.rows) for output, _ in outputs),
        block_list_lengths=(
            len(prefill.block_list),
            len(prefill.block_indices),
            len(decode.block_list),
            len(decode.block_indices),
        ),
        running=len(table.slot_of),
        kv_blocks_held=table.holders.count,
        kv_blocks_total=table.tables.pad_block,
        new_shape=prepared.new_shape,
        joined=prepared.joined,
        drafts=(drafts.decoding, drafts.total, drafts.accepted) if drafts else None,
    )
