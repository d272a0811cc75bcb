"""The steps that compile every bucket: tiny real batches, padded to each size in turn.

Their requests live in the pad block, so they touch nothing that an engine owns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.shapes import Buckets, ExactSizes, StepShape, Tile, TileShape
from hpu_runner.model_runner.batch import ModelForwardBatch, Request
from hpu_runner.model_runner.checked import Changes, CheckedRequest
from hpu_runner.model_runner.executor import Executor
from hpu_runner.model_runner.request_check import RequestChecker
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.info import ModelInfo

_REQUEST_ID = "warmup"
_MOST_TOKENS = 4  # in a request of warmup


@dataclass(frozen=True)
class Pinned(ExactSizes):
    """Buckets that pad whatever comes to one size. The first of `tiles` has all the tokens."""

    shape: StepShape
    outputs: int
    tiles: Sequence[TileShape] = ()
    idle_shared: Sequence[int] = ()

    def fit(self, need: StepShape) -> StepShape:
        return self.shape

    def cut(
        self, starts: Sequence[int], counts: Sequence[int], tokens: int, *, causal: bool
    ) -> Sequence[Tile]:
        real = sum(counts)
        return [Tile(real if at else 0, real, shape) for at, shape in enumerate(self.tiles)]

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
    tiles: Sequence[TileShape]
    block_size: int
    prompt_end: list[int]  # what this model's prompts must end with

    def steps(self) -> list[WarmupStep]:
        shapes, plain = self.buckets.warmup_shapes(), SamplingParams()
        decodes = self._accepted(self._decode(plain))
        if not decodes:
            shapes = [*dict.fromkeys(StepShape(*s[:2]) for s in shapes if s.prefill_tokens)]
        if not shapes:
            return []
        outputs = self.buckets.output_sizes()
        # The tiles of a prefill size share one step, so its strips need none of their own.
        shapes = [*{s._replace(prefill_blocks=0): s for s in shapes}.values()]
        # Largest first: if memory runs out, it does so at once.
        shapes = sorted(shapes, key=lambda shape: (shape.tokens, shape), reverse=True)
        variants = [each for feature in self.requests.features for each in feature.model_variants()]
        steps: list[WarmupStep | None] = []
        for params in (plain, *variants):
            steps += [
                self._step(self._pinned(s, min(outputs), all_tiles=True), self._plain(s, params))
                for s in shapes
            ]
            steps += self._sharing(shapes, min(outputs), self._decode(params))

        smallest = [shape for shape in shapes if shape.prefill_tokens][-1]
        steps += [
            self._step(self._pinned(smallest, size), self._prefill(params, length))
            for size in outputs
            for feature in self.requests.features
            for length, params in feature.warmup()
        ]
        ready = [step for step in steps if step]
        return ready + self._extras(shapes, min(outputs)) if decodes else ready

    def _pinned(self, shape: StepShape, outputs: int, *, all_tiles: bool = False) -> Pinned:
        """With `all_tiles`, a step of prefill alone also runs those that fit no smaller one."""
        tokens = shape.prefill_tokens
        if not tokens:
            return Pinned(shape, outputs)
        fitting = [tile for tile in self.tiles if tile.tokens <= tokens]
        least = min(
            (tile for tile in fitting if tile.segments == 1),
            key=lambda tile: (
                tile.strip * self.block_size < _MOST_TOKENS, -tile.queries, tile.strip
            ),
        )  # fmt: skip
        if shape.decode_rows or not all_tiles:
            return Pinned(shape, outputs, [least])
        own = [t for t in fitting if self.buckets.fit(StepShape(t.tokens, 1))[0] == tokens]
        own.sort(key=lambda tile: tile.tokens * tile.strip, reverse=True)
        return Pinned(shape, outputs, [least, *(own or [least])])

    def _sharing(
        self, shapes: Sequence[StepShape], outputs: int, request: Request
    ) -> list[WarmupStep | None]:
        """Each number of decode rows runs a shared strip, and the first of them every one."""
        strips = self.buckets.shared[::-1]
        by_rows = {s.decode_rows: s for s in shapes if strips and not s.prefill_tokens}
        return [
            self._step(Pinned(shape, outputs, (), strips[-1:] if at else strips), request)
            for at, shape in enumerate(by_rows.values())
        ]

    def _extras(self, shapes: Sequence[StepShape], outputs: int) -> list[WarmupStep]:
        """A block copy, then a step that is fed its token on the device."""
        prefill = self._pinned([shape for shape in shapes if shape.prefill_tokens][-1], outputs)
        first = self._step(prefill, self._prefill(SamplingParams(ignore_eos=True)))
        if not first:
            return []
        copying = replace(first.batch, block_copies=[(0, self.requests.num_blocks)])
        decode = self._pinned([shape for shape in shapes if shape.decode_rows][-1], outputs)
        return [
            replace(first, batch=copying, overlap=True),
            WarmupStep(decode, ModelForwardBatch(num_scheduled_tokens={_REQUEST_ID: 1})),
        ]

    def _prefill(self, params: SamplingParams, length: int = 1) -> Request:
        prompt = [0] * length + self.prompt_end
        table = [self.requests.num_blocks] * (len(prompt) + 1)
        return Request(_REQUEST_ID, prompt, params, [table] * len(self.requests.retention.windows))

    def _decode(self, params: SamplingParams) -> Request:
        request = self._prefill(params)
        known = len(request.prompt_token_ids)
        return replace(request, output_token_ids=[0], num_computed_tokens=known)

    def _plain(self, shape: StepShape, params: SamplingParams) -> Request:
        return self._prefill(params) if shape.prefill_tokens else self._decode(params)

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


def unmixed_sizes(buckets: Buckets, requests: RequestChecker) -> list[Pinned]:
    """The sizes that compile every step of prefill alone, or of decode alone."""
    size = requests.limits.block_size
    steps = _Rehearsal(buckets, requests, buckets.warmup_tiles(), size, []).steps()
    sizes: list[Pinned] = []
    for pinned in (step.buckets for step in steps):
        if not (pinned.shape.prefill_tokens and pinned.shape.decode_rows):
            plain = replace(pinned, outputs=min(buckets.output_sizes()))
            sizes += [plain] * (plain not in sizes)
    return sizes


def warm_up(executor: Executor, info: ModelInfo, *, show_progress: bool) -> None:
    shapes, start = executor.shapes, info.decoder_start_token_id
    steps = _Rehearsal(
        shapes.buckets,
        executor.requests,
        shapes.buckets.warmup_tiles(),
        executor.table.limits.block_size,
        [] if start is None else [start],
    ).steps()
    if not steps:
        return
    from tqdm import tqdm

    disable = None if show_progress else True
    with executor.backend.warming_up():
        for step in tqdm(steps, "Warmup", leave=False, delay=1, disable=disable):
            pending = executor.submit(step.batch, shapes.for_warmup(step.buckets))
            if pending and not step.overlap:
                pending.result()
    executor.table.apply(Changes(leaving=set(executor.table.slot_of)))
    executor.backend.fill_blocks([executor.requests.num_blocks], 0.0)
    executor.stats.restart()
