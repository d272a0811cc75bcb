"""Counts of the work done since warmup, and what the profiler is told of each step."""

from __future__ import annotations

from typing import Any, Literal

from hpu_runner.forward_meta.build import Rows, needed_shape
from hpu_runner.forward_meta.meta import Part
from hpu_runner.forward_meta.step import Step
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


def _kind(step: Step) -> Literal["prefill", "decode", "mixed", "idle"]:
    return _KINDS[len(step.meta.encoder.batch_ids) > 0, len(step.meta.decoder.batch_ids) > 0]


class Stats:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._device_before = dict(backend.counters() or {})
        self.device_seconds = 0.0  # launching ops and waiting for them; the rest is host work
        self._steps = self._mixed = self._scheduled = self._padded = 0

    def count(self, step: Step, scheduled: int) -> None:
        sent = len(step.meta.positions) + (len(step.source.positions) if step.source else 0)
        self._steps += 1
        self._mixed += _kind(step) == "mixed"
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


def _rows(part: Part) -> Rows:
    return Rows(part.batch_ids, part.context_lens, part.token_counts)


def step_facts(prepared: Prepared, inputs: SharedInputs, *, warmup: bool) -> StepFacts:
    step = prepared.step
    encoder, decoder = step.meta.encoder, step.meta.decoder
    padded_rows = [output.rows for output in step.outputs]
    return StepFacts(
        kind=_kind(step),
        real=needed_shape(_rows(encoder), _rows(decoder), inputs.limits.block_size),
        padded=step.meta.shape,
        output_rows=sum(len(owners.slots) for owners in (prepared.yielding, *prepared.scored)),
        padded_output_rows=len(step.pooled.starts) if step.pooled else sum(map(len, padded_rows)),
        block_list_lengths=(
            len(encoder.block_list),
            len(encoder.block_indices),
            len(decoder.block_list),
            len(decoder.block_indices),
        ),
        running=len(inputs.slot_of),
        kv_blocks_held=int(inputs.num_blocks.sum()),
        kv_blocks_total=inputs.tables.pad_block,
        new_shape=prepared.new_shape,
        warmup=warmup,
    )
