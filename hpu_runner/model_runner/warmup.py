"""The steps that compile every bucket: tiny real batches, padded to each size in turn.

Their requests live in the pad block, so they touch nothing that an engine owns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.shapes import Buckets, ExactSizes, StepShape
from hpu_runner.model_runner.batch import ModelForwardBatch, Request
from hpu_runner.model_runner.checked import Changes, CheckedRequest
from hpu_runner.model_runner.executor import Executor
from hpu_runner.model_runner.request_check import RequestChecker
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.info import ModelInfo

_REQUEST_ID = "warmup"


@dataclass(frozen=True)
class Pinned(ExactSizes):
    """Buckets that pad whatever comes to one size."""

    shape: StepShape
    outputs: int

    def fit(self, need: StepShape) -> StepShape:
        return self.shape

    def fit_outputs(self, rows: int) -> int:
        return self.outputs


@dataclass(frozen=True)
class WarmupStep:
    """A batch, and the size to pad it to."""

    buckets: Pinned
    batch: ModelForwardBatch
    overlap: bool = False  # leave it unread while the next step is submitted


@dataclass(frozen=True)
class _Rehearsal:
    """Works out the warmup steps for one model and one set of buckets."""

    buckets: Buckets
    requests: RequestChecker
    prompt_end: list[int]  # what this model's prompts must end with

    def steps(self) -> list[WarmupStep]:
        shapes, decodes = self.buckets.warmup_shapes(), self._accepted(self._decode())
        if not decodes:
            shapes = [*dict.fromkeys(StepShape(*s[:2]) for s in shapes if s.prefill_tokens)]
        if not shapes:
            return []
        outputs = self.buckets.output_sizes()
        # Largest first: if memory runs out, it does so at once.
        shapes = sorted(shapes, key=lambda shape: (shape.tokens, shape), reverse=True)
        steps = [self._step(Pinned(shape, min(outputs)), self._plain(shape)) for shape in shapes]

        smallest = [shape for shape in shapes if shape.prefill_tokens][-1]
        steps += [
            self._step(Pinned(smallest, size), self._prefill(params, length))
            for size in outputs
            for feature in self.requests.features
            for length, params in feature.warmup()
        ]
        ready = [step for step in steps if step]
        return ready + self._extras(shapes, min(outputs)) if decodes else ready

    def _extras(self, shapes: Sequence[StepShape], outputs: int) -> list[WarmupStep]:
        """A block copy, then a token fed on the device to each size of decode part."""
        prefill = Pinned([shape for shape in shapes if shape.prefill_tokens][-1], outputs)
        first = self._step(prefill, self._prefill(SamplingParams(ignore_eos=True)))
        if not first:
            return []
        steps = [
            replace(first, batch=replace(first.batch, block_copies=[(0, self.requests.num_blocks)]))
        ]
        decode = ModelForwardBatch(num_scheduled_tokens={_REQUEST_ID: 1})
        for shape in {s.decode_rows: s for s in shapes if s.decode_rows}.values():
            steps += [replace(first, overlap=True), WarmupStep(Pinned(shape, outputs), decode)]
        return steps

    def _prefill(self, params: SamplingParams, length: int = 1) -> Request:
        prompt = [0] * length + self.prompt_end
        return Request(_REQUEST_ID, prompt, params, [self.requests.num_blocks] * (len(prompt) + 1))

    def _decode(self) -> Request:
        request = self._prefill(SamplingParams())
        known = len(request.prompt_token_ids)
        return replace(request, output_token_ids=[0], num_computed_tokens=known)

    def _plain(self, shape: StepShape) -> Request:
        return self._prefill(SamplingParams()) if shape.prefill_tokens else self._decode()

    def _accepted(self, request: Request) -> CheckedRequest | None:
        try:
            return self.requests.check(request)
        except RequestError:
            return None  # even the smallest such request is refused, so no step like it can come

    def _step(self, buckets: Pinned, request: Request) -> WarmupStep | None:
        if not (checked := self._accepted(request)):
            return None
        batch = ModelForwardBatch(
            finished_request_ids=[_REQUEST_ID],
            new_requests=[request],
            num_scheduled_tokens={_REQUEST_ID: max(checked.unsplit - checked.num_computed, 1)},
        )
        return WarmupStep(buckets, batch)


def warm_up(executor: Executor, info: ModelInfo, *, show_progress: bool) -> None:
    shapes, start = executor.shapes, info.decoder_start_token_id
    steps = _Rehearsal(shapes.buckets, executor.requests, [] if start is None else [start]).steps()
    if not steps:
        return
    from tqdm import tqdm

    for step in tqdm(
        steps, "Warmup", leave=False, delay=1, disable=None if show_progress else True
    ):
        pending = executor.submit(step.batch, shapes.for_warmup(step.buckets))
        if pending and not step.overlap:
            pending.result()
    executor.table.apply(Changes(leaving=set(executor.table.slot_of)))
    executor.backend.fill_blocks([executor.requests.num_blocks], 0.0)
    executor.stats.restart()
