"""One step, from the engine's batch to its tokens. `submit` and `_post_process` are all of it."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Any

from hpu_runner.forward_meta.build import Rows, build_forward_meta, needed_shape
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput
from hpu_runner.model_runner.lockstep import Lockstep
from hpu_runner.model_runner.pending import PendingStep, UnreadSteps
from hpu_runner.model_runner.post_process import PostProcessor
from hpu_runner.model_runner.prepare import Prepared, StepBuilder
from hpu_runner.model_runner.request_checks import RequestChecker
from hpu_runner.model_runner.sampler import Sampler
from hpu_runner.model_runner.schedule import AnyBatch, BatchChecker, Schedule
from hpu_runner.model_runner.shape_guard import ShapeGuard
from hpu_runner.model_runner.shared_inputs import SharedInputs
from hpu_runner.model_runner.stats import Stats, step_facts
from hpu_runner.ops.contract import Backend
from hpu_runner.profiling import facts as stages
from hpu_runner.profiling.step_profiler import StepProfiler, StepTimer

if TYPE_CHECKING:
    from paddle import Tensor

    from hpu_runner.models.base import Model

_IDLE_SECONDS = 0.001
_ALL_PADDING = StepShape(decode_rows=1, decode_blocks=1)


class Executor:
    def __init__(
        self,
        *,
        model: Model,
        backend: Backend,
        requests: RequestChecker,
        shapes: ShapeGuard,
        lockstep: Lockstep,
        profiler: StepProfiler,
        apply_stop_rules: bool,
    ) -> None:
        info = requests.info
        self.backend, self.requests, self.shapes = backend, requests, shapes
        self.inputs = SharedInputs(requests.limits, requests.num_blocks, info.num_token_types > 0)
        self.forward_meta = build_forward_meta(self.inputs.tables, Rows(), Rows(), StepShape())
        self.stats = Stats(backend)
        self._model, self._lockstep, self._profiler = model, lockstep, profiler
        self._forward, self._encode = backend.capture(model), backend.capture(model.encode)
        sampler = Sampler(self.inputs, info, lockstep.shared_seed())
        self._builder = StepBuilder(self.inputs, sampler, shapes, info, apply_stop_rules)
        self._post = PostProcessor(self.inputs, sampler, info, apply_stop_rules)
        self._unread = UnreadSteps(self.inputs, sampler)

    def submit(self, batch: AnyBatch) -> PendingStep | None:
        backend, timer = self.backend, self._profiler.begin_step(self.shapes.warming_up)
        with timer.stage(stages.PREPARE):
            prepared = self._prepare_inputs(batch)
        if prepared is None:
            if self._lockstep.expert_parallel:
                time.sleep(_IDLE_SECONDS)  # engines call in a tight loop then, work or none
            return None
        step, samples, pooled, began = prepared.step, [], None, time.perf_counter()

        with timer.stage(stages.MODEL):
            if step.source:
                self._encode(step.source.ids_remove_padding, step.source)
            hidden = self._forward(step.meta.ids_remove_padding, step.meta)

        for output in step.outputs:
            with timer.stage(stages.REBUILD_PADDING):
                rows = backend.gather_rows(hidden, output)
            with timer.stage(stages.COMPUTE_LOGITS):
                logits = self._model.compute_logits(rows)
            with timer.stage(stages.SAMPLER):
                samples.append(backend.sample(logits, output))

        if step.pooled:
            with timer.stage(stages.REBUILD_PADDING):
                rows = backend.pool_rows(hidden, step.pooled)
            with timer.stage(stages.COMPUTE_LOGITS):
                pooled = self._model.finish_pooled(rows)

        self.stats.device_seconds += time.perf_counter() - began
        return self._unread.add(
            prepared, partial(self._post_process, timer, prepared, samples, pooled)
        )

    def _post_process(
        self, timer: StepTimer, prepared: Prepared, samples: list[Any], pooled: Tensor | None
    ) -> ModelRunnerOutput:
        """The step's only wait for the device."""
        with timer.stage(stages.POST_PROCESS):
            began = time.perf_counter()
            tokens = [self.backend.read_samples(handle) for handle in samples]
            vectors = None if pooled is None else self.backend.to_host(pooled)
            self.stats.device_seconds += time.perf_counter() - began
            output = self._post.file(prepared, tokens, vectors)
        timer.end(partial(step_facts, prepared, self.inputs))
        return output

    def _prepare_inputs(self, batch: AnyBatch) -> Prepared | None:
        plan = self._check(batch)
        if self._unread.read_what_blocks(plan):
            plan = self._check(batch)  # some of its requests may have just ended
        need, size = plan.need, self.inputs.limits.block_size
        if len(plan.block_copies) and not need.tokens:
            need = _ALL_PADDING  # copies travel with a step
        need = self._lockstep.largest(need)
        shape = self.shapes.fit(need) if need.tokens else None
        source = None
        if len(plan.source.slots):
            source = self.shapes.fit_source(needed_shape(plan.source, Rows(), size))

        # Nothing above changed any request, and nothing below refuses one.
        self._builder.apply_changes(plan)
        if shape is None:
            return None
        unread = self._unread.last
        prepared = self._builder.build(plan, shape, source, unread)
        self.backend.upload(prepared.step, overlapped=unread is not None)
        self.forward_meta = prepared.step.meta
        self.stats.count(prepared, plan.tokens)
        return prepared

    def _check(self, batch: AnyBatch) -> Schedule:
        pad_block = self.requests.num_blocks
        last_block = pad_block if self.shapes.warming_up else pad_block - 1
        return BatchChecker(self.inputs, self.requests, last_block).check(batch)

    def finish(self) -> None:
        """Read what is left, and keep joining the collectives while other ranks have requests."""
        self._unread.read_until(0)
        self._lockstep.closing = True
        while self._lockstep.others_open:
            if step := self.submit(ModelForwardBatch()):
                step.result()
