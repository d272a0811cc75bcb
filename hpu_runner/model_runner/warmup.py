"""The steps that compile every bucket: tiny real batches, padded to each size in turn.

Their requests live in the pad block, so they touch nothing that an engine owns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.shapes import Buckets, ExactSizes, StepShape
from hpu_runner.model_runner.batch import ModelForwardBatch, Request
from hpu_runner.model_runner.executor import Executor
from hpu_runner.model_runner.request_checks import RequestChecker
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.model_runner.stats import Stats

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
    buckets: Pinned
    batch: ModelForwardBatch
    overlap: bool = False  # leave it unread while the next step is submitted


def _sampler_variants() -> Iterator[SamplingParams]:
    yield SamplingParams()
    yield SamplingParams(
        temperature=0.5,
        top_k=1,
        top_p=0.5,
        min_p=0.5,
        seed=0,
        repetition_penalty=2,
        presence_penalty=1,
        frequency_penalty=1,
        logit_bias={0: 1},
        allowed_token_ids=(0,),
        logprobs=1,
    )


@dataclass(frozen=True)
class _Planner:
    buckets: Buckets
    requests: RequestChecker

    def steps(self) -> list[WarmupStep]:
        shapes = self.buckets.warmup_shapes()
        if self.requests.info.pooling:  # such a model never decodes
            shapes = [*dict.fromkeys(StepShape(*s[:2]) for s in shapes if s.prefill_tokens)]
        if not shapes:
            return []
        outputs = self.buckets.output_sizes()
        # Largest first: if memory runs out, it does so at once.
        shapes = sorted(shapes, key=lambda shape: (shape.tokens, shape), reverse=True)
        steps = [self._step(Pinned(shape, min(outputs)), self._plain(shape)) for shape in shapes]

        smallest = [shape for shape in shapes if shape.prefill_tokens][-1]
        for size in outputs:
            for params in _sampler_variants():
                steps.append(self._step(Pinned(smallest, size), self._prefill(params)))
            scored = self._request([0, 0], SamplingParams(prompt_logprobs=1))
            steps.append(self._step(Pinned(smallest, size), scored))
        ready = [step for step in steps if step]
        return ready if self.requests.info.pooling else ready + self._extras(shapes, min(outputs))

    def _extras(self, shapes: Sequence[StepShape], outputs: int) -> list[WarmupStep]:
        """A block copy, then a token fed on the device to each size of decode part."""
        prefill = Pinned([shape for shape in shapes if shape.prefill_tokens][-1], outputs)
        first = self._step(prefill, self._prefill(SamplingParams(ignore_eos=True)))
        if not first or not self._step(prefill, self._decode()):
            return []
        steps = [
            replace(first, batch=replace(first.batch, block_copies=[(0, self.requests.num_blocks)]))
        ]
        decode = ModelForwardBatch(num_scheduled_tokens={_REQUEST_ID: 1})
        for shape in {s.decode_rows: s for s in shapes if s.decode_rows}.values():
            steps += [replace(first, overlap=True), WarmupStep(Pinned(shape, outputs), decode)]
        return steps

    def _request(self, prompt: list[int], params: SamplingParams) -> Request:
        return Request(_REQUEST_ID, prompt, params, [self.requests.num_blocks] * (len(prompt) + 1))

    def _prefill(self, params: SamplingParams) -> Request:
        start = self.requests.info.decoder_start_token_id
        return self._request([0] if start is None else [0, start], params)

    def _decode(self) -> Request:
        request = self._prefill(SamplingParams())
        known = len(request.prompt_token_ids)
        return replace(request, output_token_ids=[0], num_computed_tokens=known)

    def _plain(self, shape: StepShape) -> Request:
        return self._prefill(SamplingParams()) if shape.prefill_tokens else self._decode()

    def _step(self, buckets: Pinned, request: Request) -> WarmupStep | None:
        try:
            self.requests.check(request)
        except RequestError:
            return None  # even the smallest such request is refused, so no step like it can come
        whole_prompt = self.requests.info.has_source and not request.num_computed_tokens
        batch = ModelForwardBatch(
            finished_request_ids=[_REQUEST_ID],
            new_requests=[request],
            num_scheduled_tokens={
                _REQUEST_ID: len(request.prompt_token_ids) if whole_prompt else 1
            },
        )
        return WarmupStep(buckets, batch)


def warm_up(executor: Executor, *, show_progress: bool) -> None:
    shapes, buckets = executor.shapes, executor.shapes.buckets
    if not (steps := _Planner(buckets, executor.requests).steps()):
        return
    from tqdm import tqdm

    shapes.warming_up = True
    try:
        for step in tqdm(
            steps, "Warmup", leave=False, delay=1, disable=None if show_progress else True
        ):
            shapes.buckets = step.buckets
            pending = executor.submit(step.batch)
            if pending and not step.overlap:
                pending.result()
    finally:
        shapes.warming_up, shapes.buckets = False, buckets
    if _REQUEST_ID in executor.inputs.slot_of:
        executor.inputs.leave(_REQUEST_ID)
    executor.backend.fill_blocks([executor.requests.num_blocks], 0.0)
    executor.stats = Stats(executor.backend)
