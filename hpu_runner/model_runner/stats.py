"""Counts of the work done since warmup, and what the profiler is told of each step."""

from __future__ import annotations

from typing import Any, Literal

from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.model_runner.prepare import Prepared
from hpu_runner.model_runner.shared_inputs import SharedInputs
from hpu_runner.ops.contract import Backend
from hpu_runner.profiling.facts import StepFacts

_KINDS: dict[tuple[bool, bool], Literal["prefill", "decode", "mixed", "idle"]] = {
    (True, False): "prefill",
    (False, True): "decode",
    (True, True): "mixed",
    (False, False): "idle",
}


def _kind(need: StepShape) -> Literal["prefill", "decode", "mixed", "idle"]:
    return _KINDS[need.prefill_tokens > 0, need.decode_rows > 0]


class Stats:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._device_before = dict(backend.counters() or {})
        self.device_seconds = 0.0  # launching ops and waiting for them; the rest is host work
        self._steps = self._mixed = self._scheduled = self._padded = 0

    def count(self, prepared: Prepared, scheduled: int) -> None:
        step = prepared.step
        sent = len(step.meta.positions) + (len(step.source.positions) if step.source else 0)
        self._steps += 1
        self._mixed += _kind(prepared.need) == "mixed"
        self._scheduled += scheduled
        self._padded += sent - scheduled

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {
            "steps": self._steps,
            "mixed_steps": self._mixed,
            "scheduled_tokens": self._scheduled,
            "padded_tokens": self._padded,
        }
        if totals := self._backend.counters():
            since = {name: total - self._device_before[name] for name, total in totals.items()}
            report["device"] = {
                "recipes_in_warmup": self._device_before["recipes"],
                "recipes_after_warmup": since.pop("recipes"),
                **since,
            }
        return report


def step_facts(prepared: Prepared, inputs: SharedInputs) -> StepFacts:
    step = prepared.step
    prefill, decode = step.meta.prefill, step.meta.decode
    rows, padded_rows = len(prepared.yielding.slots), len(step.pooled.starts) if step.pooled else 0
    for owners in prepared.scored:
        rows += len(owners.slots)
    for output in step.outputs:
        padded_rows += len(output.rows)
    return StepFacts(
        kind=_kind(prepared.need),
        real=prepared.need,
        padded=step.meta.shape,
        output_rows=rows,
        padded_output_rows=padded_rows,
        block_list_lengths=(
            len(prefill.block_list),
            len(prefill.block_indices),
            len(decode.block_list),
            len(decode.block_indices),
        ),
        running=len(inputs.slot_of),
        kv_blocks_held=inputs.blocks_held,
        kv_blocks_total=inputs.tables.pad_block,
        new_shape=prepared.new_shape,
    )
