"""One step, from the engine's batch to its tokens: `forward`, `sample` and `_finish`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_runner.errors import RunnerError
from hpu_runner.forward_meta.build import Rows, build_forward_meta
from hpu_runner.forward_meta.sampling import masked
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.forward_meta.step import Output
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput
from hpu_runner.model_runner.batch_check import BatchChecker
from hpu_runner.model_runner.batch_forms import AnyBatch, check_any_form
from hpu_runner.model_runner.checked import CheckedBatch
from hpu_runner.model_runner.drafts import Drafts, place_drafts
from hpu_runner.model_runner.feature import Feature, Features
from hpu_runner.model_runner.lockstep import Lockstep
from hpu_runner.model_runner.pending import PendingStep, UnreadSteps
from hpu_runner.model_runner.prepare import StepBuilder
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.request_check import RequestChecker
from hpu_runner.model_runner.requests import RequestTable
from hpu_runner.model_runner.results import Results
from hpu_runner.model_runner.shape_guard import ShapeGuard
from hpu_runner.model_runner.sharing_check import may_write_shared
from hpu_runner.model_runner.stats import Stats, count_joined, step_facts
from hpu_runner.ops.contract import Backend, PassOp
from hpu_runner.profiling import facts as stages
from hpu_runner.profiling.step_profiler import StepProfiler, StepTimer

if TYPE_CHECKING:
    from paddle import Tensor

    from hpu_runner.models.base import Model

_IDLE_SECONDS = 0.001


@dataclass(slots=True)
class Launched:
    """A step that is on the device."""

    prepared: PreparedStep
    features: Sequence[Feature]  # those in use when it was prepared
    timer: StepTimer
    late_sampling: bool
    states: dict[str, Tensor] = field(default_factory=dict)  # each pass's result, until `sample`
    handles: list[Any] = field(default_factory=list)  # what to read, for each output
    logits: list[tuple[Output, Tensor]] = field(default_factory=list)  # those to read as well


class Executor:
    """Runs batches through the six stages. What a step computes is up to the features."""

    def __init__(
        self,
        *,
        model: Model,
        backend: Backend,
        table: RequestTable,
        requests: RequestChecker,
        shapes: ShapeGuard,
        lockstep: Lockstep,
        profiler: StepProfiler,
    ) -> None:
        self.backend, self.table, self.requests, self.shapes = backend, table, requests, shapes
        self.forward_meta = build_forward_meta(table.tables, Rows(), Rows(), StepShape())
        self.stats = Stats(backend)
        self._model, self._lockstep, self._profiler = model, lockstep, profiler
        self._checker = BatchChecker(table, requests, last_block=requests.num_blocks - 1)
        self._features = Features(requests.features, table)
        self._builder = StepBuilder(table, lockstep)
        self._unread = UnreadSteps(table)
        self._captured: dict[str, PassOp] = {}
        self._unsampled: Launched | None = None  # a step with `late_sampling`

    def submit(self, batch: AnyBatch, warmup: ShapeGuard | None = None) -> PendingStep | None:
        launched = self.forward(batch, warmup)
        return self.sample(launched) if launched else None

    def forward(
        self, batch: AnyBatch, warmup: ShapeGuard | None = None, *, late_sampling: bool = False
    ) -> Launched | None:
        """Launch the model. `sample` must follow before the next batch.

        With `late_sampling` the features give their settings only in `sample`, so they can be
        worked out while the model runs. On a card that costs a second upload.
        """
        if self._unsampled:
            raise RunnerError("sample the step that forward launched before the next batch")
        timer = self._profiler.begin_step(warmup is not None)
        with timer.stage(stages.PREPARE):
            launched = self._prepare_inputs(batch, warmup, timer, late_sampling)
        if launched is None:
            if self._lockstep.expert_parallel:
                time.sleep(_IDLE_SECONDS)  # engines call in a tight loop then, work or none
            return None
        with self.stats.on_device, timer.stage(stages.MODEL):
            for name, meta in launched.prepared.step.passes.items():
                launched.states[name] = self._pass_op(name)(meta.ids_remove_padding, meta)
        self._unsampled = launched if late_sampling else None
        return launched

    def sample(self, launched: Launched, late: Sequence[Feature] = ()) -> PendingStep:
        """Launch the heads and the sampler. `late` are further features, of this step alone."""
        backend, timer = self.backend, launched.timer
        if launched.late_sampling:
            self._add_late_sampling(launched, late)
        with self.stats.on_device:
            for output in launched.prepared.step.outputs:
                with timer.stage(stages.REBUILD_PADDING):
                    rows = backend.gather_rows(launched.states[output.of_pass], output)
                with timer.stage(stages.COMPUTE_LOGITS):
                    result = getattr(self._model, output.head)(rows)
                if output.reads_logits:
                    launched.logits.append((output, result))
                if output.kind == "tokens":
                    with timer.stage(stages.SAMPLER):
                        result = backend.sample(result, output)
                launched.handles.append(result)
        launched.states.clear()
        return self._unread.add(launched.prepared, partial(self._finish, launched))

    def _finish(self, launched: Launched, number: int) -> ModelRunnerOutput:
        """The step's only wait for the device."""
        prepared = launched.prepared
        with launched.timer.stage(stages.POST_PROCESS):
            with self.stats.on_device:
                self._read_outputs(launched)
            results = Results(self.table, prepared, number)
            for feature in launched.features:
                feature.record(results)
            finished = results.finish()
            if prepared.drafts:
                self.stats.count_drafts(prepared.drafts)
        launched.timer.end(partial(step_facts, prepared, self.table))
        return finished

    def _prepare_inputs(
        self, batch: AnyBatch, warmup: ShapeGuard | None, timer: StepTimer, late_sampling: bool
    ) -> Launched | None:
        if isinstance(batch, ModelForwardBatch) and batch.draft_token_ids:
            self._unread.read_until(0)  # drafts follow a token that the host knows
        unread, checker = self._unread.make_room(), self._checker
        if warmup:  # its requests live in the pad block
            checker = replace(checker, last_block=self.table.tables.pad_block)
        checked = check_any_form(checker, batch)

        # Nothing above changed any request, and nothing below refuses one.
        self.table.apply(checked.changes)
        features = self._features.in_use_after(checked.changes)
        drafts = self._drafts(checked, features, timer, late_sampling) if checked.drafts else None
        prepared = self._builder.build(checked, features, warmup or self.shapes, unread, drafts)
        if prepared is None:
            return None
        self.table.reserve(prepared.running.slots, prepared.running.positions)
        if drafts or (not warmup and may_write_shared(self.table, prepared.complete.slots)):
            prepared.read_before_next = True  # the next batch's check needs their new tokens
        for feature in features:
            feature.add_outputs(prepared)
        launched = Launched(prepared, features, timer, late_sampling)
        if not late_sampling:
            _add_sampling(launched)
        elif unread and not unread.step.outputs:
            # With nothing to read between them, each of the two uploads would wait on its own.
            self.backend.synchronize()
            unread = None
        self.backend.upload(prepared.step, overlapped=bool(unread or (drafts and drafts.read)))
        self.forward_meta = prepared.step.meta
        if joining := checked.changes.joining:
            prepared.joined = count_joined(joining.values())
        self.stats.count(prepared, sum(checked.counts.tolist()))
        return launched

    def _add_late_sampling(self, launched: Launched, late: Sequence[Feature]) -> None:
        if launched is not self._unsampled:
            raise RunnerError("this step was sampled already, or its cache is gone")
        self._unsampled, launched.features = None, [*launched.features, *late]
        # A card's next upload would have to wait for this one, and so for the model, anyway.
        launched.prepared.read_before_next = True
        with launched.timer.stage(stages.SAMPLER):
            _add_sampling(launched)

    def _read_outputs(self, launched: Launched) -> None:
        backend = self.backend
        for output, handle in zip(launched.prepared.step.outputs, launched.handles, strict=True):
            read = backend.read_samples if output.kind == "tokens" else backend.to_host
            output.result = read(handle)
        for output, logits in launched.logits:
            assert output.sampling
            output.result.logits = masked(backend.to_host(logits), output.sampling.bitmask)

    def _drafts(
        self, checked: CheckedBatch, features: Sequence[Feature], timer: StepTimer, late: bool
    ) -> Drafts | None:
        drafts = place_drafts(self.table, checked, wanted_on_host=late)
        if drafts and drafts.to_fill.any():
            with self.stats.on_device, timer.interlude(stages.MODEL):
                for feature in features:
                    feature.fill_drafts(drafts)
        return drafts

    def _pass_op(self, name: str) -> PassOp:
        if name not in self._captured:
            self._captured[name] = self.backend.capture(getattr(self._model, name))
        return self._captured[name]

    def close(self) -> None:
        """Read what is left, and keep joining the collectives while other ranks have requests."""
        if self._unsampled:
            self.sample(self._unsampled)
        self._unread.read_until(0)
        self._lockstep.closing = True
        while self._lockstep.others_open:
            if step := self.submit(ModelForwardBatch()):
                step.result()


def _add_sampling(launched: Launched) -> None:
    for feature in launched.features:
        feature.add_sampling(launched.prepared)
