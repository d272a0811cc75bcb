"""LoRA: each token runs through the model with its own request's adapter, or with none."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.model_runner.adapters import BLANK, Loaded
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedBatch, CheckedRequest
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.ops.lora import NO_SEAT


class Lora(Feature):
    """Has a step's adapters seated, and fills `ForwardMeta.adapter_seats`."""

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        self._adapters = setup.adapters
        self._by_slot: dict[int, Loaded] = {}

    def check(self, request: Request, checked: CheckedRequest) -> None:
        if checked.params.lora is not None:
            self._adapters.find(checked.params.lora)

    def check_batch(self, batch: CheckedBatch) -> None:
        joining, most = batch.changes.joining, self._adapters.limits.seats
        if not most or len(self._by_slot) + len(joining) <= most:
            return
        used: set[Loaded] = set()
        for name, slot in zip(batch.req_ids, batch.slots.tolist(), strict=True):
            if adapter := self._of(joining[name]) if name in joining else self._by_slot.get(slot):
                used.add(adapter)
            if len(used) > most:
                raise RequestError(f"its adapter is one too many: max_loras is {most}", name)

    def join(self, slot: int, request: CheckedRequest) -> bool:
        if self._by_slot:  # let go of those that left, whose adapters may have been unloaded
            staying = set(self.table.slot_of.values()) - {slot}
            self._by_slot = {at: self._by_slot[at] for at in self._by_slot.keys() & staying}
        if adapter := self._of(request):
            self._by_slot[slot] = adapter
        return adapter is not None

    def add_outputs(self, prepared: PreparedStep) -> None:
        slots = prepared.running.slots.tolist()
        used = {slot: self._by_slot[slot] for slot in slots if slot in self._by_slot}
        if not used:
            return
        seats = self._adapters.seat(dict.fromkeys(used.values()))
        by_slot = np.full(self.table.limits.max_num_seqs, NO_SEAT, np.int32)
        by_slot[list(used)] = [seats[adapter] for adapter in used.values()]
        prepared.step.meta.set_adapter_seats(by_slot)

    def model_variants(self) -> Iterator[SamplingParams]:
        if self._adapters.limits.seats:
            yield SamplingParams(lora=BLANK)

    def _of(self, request: CheckedRequest) -> Loaded | None:
        name = request.params.lora
        return None if name is None else self._adapters.find(name)
