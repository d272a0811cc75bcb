"""The stage timer that the runner wraps around each step."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from multiprocessing.util import Finalize
from time import perf_counter_ns
from typing import Any

from hpu_runner.profiling.facts import MODEL, STAGES, StepFacts
from hpu_runner.profiling.flags import Flags
from hpu_runner.profiling.record import OpTime, Run, TimedStep
from hpu_runner.profiling.trace import TraceWindow
from hpu_runner.profiling.writer import ProfileWriter

Counters = Callable[[], Mapping[str, int] | None]
_NOTHING = nullcontext()


class StepTimer:
    """Times one step. This base, which does nothing, serves while profiling is off."""

    def stage(self, name: str) -> AbstractContextManager[None]:
        """A stage may be entered any number of times, but not within another."""
        return _NOTHING

    def end(self, make_facts: Callable[[], StepFacts]) -> None:
        """Record the step. A timer that is never ended records nothing."""


_OFF = StepTimer()


class StepProfiler:
    def __init__(
        self, flags: Flags, run: Run, wait: Callable[[], None], counters: Counters | None
    ) -> None:
        self.times_ops = flags.ops
        self._wait = wait if flags.sync else None
        self._counters = counters if flags.log and counters and counters() is not None else None
        self._trace: TraceWindow | None = None
        self._writer: ProfileWriter | None = None
        if flags.trace_steps:
            self._trace = TraceWindow(flags.trace_steps, flags.trace_folder, run.rank)
        if flags.log:
            self._writer = ProfileWriter(flags.log, run, flags.max_file_bytes, flags.older_files)
        # Unlike atexit's, these also run when a worker of `multiprocessing` ends.
        self._closers = [
            Finalize(self, close, exitpriority=0)
            for close in (self._writer and self._writer.close, self._trace and self._trace.stop)
            if close
        ]
        self._launched = 0  # serving steps that reached the model; runs ahead under overlap
        self._ended = {False: 0, True: 0}  # by whether they were warmup
        self._events = 0  # beginnings and ends, by which a step sees that another came between
        self._in_stage: _Timer | None = None

    @classmethod
    def from_env(
        cls,
        *,
        rank: int = 0,
        world_size: int = 1,
        wait: Callable[[], None] = lambda: None,
        limits: Mapping[str, int],
        counters: Counters | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> StepProfiler:
        """`wait` blocks until the device is idle; `counters` gives its running totals, if any."""
        flags = Flags.read(os.environ if environ is None else environ)
        run = Run(os.getpid(), rank, world_size, flags.sync, dict(limits))
        return cls(flags, run, wait, counters)

    def begin_step(self, warmup: bool = False) -> StepTimer:
        return _Timer(self, warmup) if self._closers else _OFF

    def op_range(self, name: str) -> AbstractContextManager[Any]:
        """A named range in the trace, if the running stage is being traced."""
        timer = self._in_stage
        return timer.trace.named_range(name) if timer and timer.trace else _NOTHING

    def add_op(self, op: OpTime) -> None:
        """Count an op towards the step whose stage is running."""
        if self._in_stage and self._in_stage.ops is not None:
            self._in_stage.ops.append(op)

    def close(self) -> None:
        """Write out all that is left. Later steps run unprofiled."""
        while self._closers:
            self._closers.pop()()

    def _finish(self, step: TimedStep) -> None:
        self._events += 1
        self._ended[step.warmup] += 1
        if self._writer:
            self._writer.put(step)
        if self._trace and self._ended[False] == self._trace.steps.stop:
            self._trace.stop()


class _Timer(StepTimer):
    def __init__(self, profiler: StepProfiler, warmup: bool) -> None:
        self._profiler = profiler
        self._warmup = warmup
        self._launched = warmup
        window = profiler._trace
        self.trace = window if window and not warmup and window.covers(profiler._launched) else None
        self.ops: list[OpTime] | None = [] if profiler.times_ops and not warmup else None
        self._stage_ns = dict.fromkeys(STAGES, 0)
        self._device: dict[str, Counter[str]] = {}
        self._events = profiler._events = profiler._events + 1
        self._began = time.time()
        self._began_ns = perf_counter_ns()

    def stage(self, name: str) -> AbstractContextManager[None]:
        self._stage = name
        return self

    def __enter__(self) -> None:
        self._entered_ns = perf_counter_ns()
        profiler = self._profiler
        profiler._in_stage = self
        if self._stage == MODEL:
            self._launch()
        if self.trace:
            self._range = self.trace.named_range(self._stage)
            self._range.__enter__()
        if profiler._counters:
            self._totals = dict(profiler._counters() or {})

    def __exit__(self, error_type: object, *_: object) -> None:
        profiler = self._profiler
        if profiler._counters:  # before sync mode's wait, which is not the stage's doing
            for name, total in (profiler._counters() or {}).items():
                if (increase := total - self._totals.get(name, 0)) > 0:
                    self._device.setdefault(self._stage, Counter())[name] += increase
        if profiler._wait and error_type is None:
            profiler._wait()
        if self.trace:
            self._range.__exit__(None, None, None)
        profiler._in_stage = None
        self._stage_ns[self._stage] += perf_counter_ns() - self._entered_ns

    def end(self, make_facts: Callable[[], StepFacts]) -> None:
        wall_ns = perf_counter_ns() - self._began_ns
        profiler = self._profiler
        self._launch()
        profiler._finish(
            TimedStep(
                number=profiler._ended[self._warmup],
                warmup=self._warmup,
                began=self._began,
                wall_ns=wall_ns,
                overlapped=profiler._events != self._events,
                stage_ns=self._stage_ns,
                facts=make_facts(),
                device=self._device if profiler._counters else None,
                ops=self.ops,
            )
        )

    def _launch(self) -> None:
        if not self._launched:
            self._launched = True
            self._profiler._launched += 1
