"""The stage timer that the runner wraps around each step."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from time import perf_counter_ns
from typing import Any

from hpu_runner.profiling.facts import MODEL, STAGES, StepFacts
from hpu_runner.profiling.flags import Flags
from hpu_runner.profiling.record import OpTime, Run, TimedStep
from hpu_runner.profiling.session import Session
from hpu_runner.profiling.trace import Trace
from hpu_runner.profiling.writer import ProfileWriter

Counters = Callable[[], Mapping[str, int] | None]
_NOTHING = nullcontext()


class StepTimer:
    """Times one step. This base, which does nothing, serves warmup while profiling is off."""

    def stage(self, name: str) -> AbstractContextManager[None]:
        """A stage may be entered many times. Only another step's stages may run within it."""
        return _NOTHING

    def interlude(self, name: str) -> AbstractContextManager[None]:
        """A part of the running stage that counts towards another."""
        return _NOTHING

    def end(self, make_facts: Callable[[], StepFacts]) -> None:
        """Record the step. A timer that is never ended records nothing."""


_OFF = StepTimer()


class _Totals(StepTimer):
    """Adds up each stage's time, and no more. One serves all steps while profiling is off."""

    def __init__(self, total_ns: dict[str, int]) -> None:
        self._total_ns = total_ns
        self._entered: list[str] = []  # the last is running
        self._mark_ns = 0

    def stage(self, name: str) -> AbstractContextManager[None]:
        self._stage = name
        return self

    def __enter__(self) -> None:
        now = perf_counter_ns()
        if self._entered:
            self._total_ns[self._entered[-1]] += now - self._mark_ns
        self._entered.append(self._stage)
        self._mark_ns = now

    def __exit__(self, *_: object) -> None:
        now = perf_counter_ns()
        self._total_ns[self._entered.pop()] += now - self._mark_ns
        self._mark_ns = now


class StepProfiler:
    """One runner's profiler: it hands out a timer for each step, and stores what they measured."""

    def __init__(
        self, flags: Flags, run: Run, wait: Callable[[], None], counters: Counters | None
    ) -> None:
        self.times_ops = flags.ops
        self._wait = wait if flags.sync else None
        self.total_ns = dict.fromkeys(STAGES, 0)  # of the serving steps
        self._totals = _Totals(self.total_ns)
        self._session: Session | None = None
        self._counters = counters if flags.log and counters and counters() is not None else None
        self._flags, self._run = flags, run
        self._open()

    def _open(self) -> None:
        """Begin this process's run."""
        flags, run = self._flags, self._run
        self._trace: Trace | None = None
        self._writer: ProfileWriter | None = None
        if flags.trace_steps:
            self._trace = Trace(flags.trace_steps, flags.trace_folder, run.rank)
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
        self._latest: _Timer | None = None  # the last to begin, or to leave a stage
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
        model: str = "",
        backend: str = "",
        environ: Mapping[str, str] | None = None,
    ) -> StepProfiler:
        """`wait` blocks until the device is idle; `counters` gives its running totals, if any."""
        flags = Flags.read(os.environ if environ is None else environ)
        name = model.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
        run = Run(os.getpid(), rank, world_size, flags.sync, dict(limits), name, backend)
        return cls(flags, run, wait, counters)

    def begin_step(self, warmup: bool = False) -> StepTimer:
        if not (self._closers or self._session):
            return _OFF if warmup else self._totals
        if self._run.pid != os.getpid():  # a fork: the writer's thread and queue are the parent's
            self._run = replace(self._run, pid=os.getpid())
            self._session = None
            self._open()
        return _Timer(self, warmup)

    def start_session(self, folder: Path, steps: range) -> None:
        """Trace and log these steps, of which the next to begin is 0. Ends an earlier session."""
        self.stop_session()
        steps = range(self._launched + steps.start, self._launched + steps.stop)
        self._session = Session(folder, steps, self._run, self._flags)

    def stop_session(self) -> None:
        if session := self._session:
            self._session = None
            session.close()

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
        self.stop_session()
        while self._closers:
            self._closers.pop()()

    def _finish(self, step: TimedStep) -> None:
        self._ended[step.warmup] += 1
        if not step.warmup:
            for stage, spent in step.stage_ns.items():
                self.total_ns[stage] += spent
            if self._session and self._session.record(step):
                self.stop_session()
        if self._writer:
            self._writer.put(step)
        if self._trace and self._ended[False] == self._trace.steps.stop:
            self._trace.stop()


class _Timer(StepTimer):
    """Times one step while profiling is on."""

    def __init__(self, profiler: StepProfiler, warmup: bool) -> None:
        self._profiler = profiler
        self._warmup = warmup
        self._launched = warmup
        trace = profiler._session.trace if profiler._session else profiler._trace
        self.trace = trace if trace and not warmup and trace.covers(profiler._launched) else None
        self.ops: list[OpTime] | None = [] if profiler.times_ops and not warmup else None
        self._stage_ns = dict.fromkeys(STAGES, 0)
        self._device: dict[str, dict[str, int]] = {}
        self._wall_ns = 0
        self._overlapped = False
        self._began = time.time()
        profiler._latest = self
        self._mark_ns = perf_counter_ns()

    def stage(self, name: str) -> AbstractContextManager[None]:
        self._stage = name
        return self

    @contextmanager
    def interlude(self, name: str) -> Iterator[None]:
        def switch(stage: str) -> None:
            self._pause(wait=True)
            self._stage = stage
            self._resume()

        running = self._stage
        switch(name)
        yield
        switch(running)

    def __enter__(self) -> None:
        self._outer = self._profiler._in_stage
        if self._outer:  # it needs this step's token, and stands still meanwhile
            self._outer._overlapped = True
            self._outer._pause(wait=False)
        if self._stage == MODEL:
            self._launch()
        self._resume()

    def __exit__(self, error_type: object, *_: object) -> None:
        self._pause(wait=error_type is None)
        if self._outer:
            self._outer._resume()

    def end(self, make_facts: Callable[[], StepFacts]) -> None:
        profiler = self._profiler
        self._launch()
        profiler._finish(
            TimedStep(
                number=profiler._ended[self._warmup],
                warmup=self._warmup,
                began=self._began,
                wall_ns=self._wall_ns,
                overlapped=self._overlapped,
                stage_ns=self._stage_ns,
                facts=make_facts(),
                device=self._device if profiler._counters else None,
                ops=self.ops,
            )
        )

    def _resume(self) -> None:
        profiler, now = self._profiler, perf_counter_ns()
        if profiler._latest is self:
            self._wall_ns += now - self._mark_ns
        else:
            self._overlapped = True
        self._mark_ns = now
        profiler._in_stage = self
        if self.trace:
            self._range = self.trace.named_range(self._stage)
            self._range.__enter__()
        if profiler._counters:
            self._totals = dict(profiler._counters() or {})

    def _pause(self, *, wait: bool) -> None:
        profiler = self._profiler
        profiler._in_stage, profiler._latest = None, self
        if profiler._counters:  # before sync mode's wait, which is not the stage's doing
            for name, total in (profiler._counters() or {}).items():
                if not isinstance(total, int):  # a record holds counts, and no calculated time
                    continue
                if (increase := total - self._totals.get(name, 0)) > 0:
                    counts = self._device.setdefault(self._stage, {})
                    counts[name] = counts.get(name, 0) + increase
        if wait and profiler._wait:
            profiler._wait()
        if self.trace:
            self._range.__exit__(None, None, None)
        spent = perf_counter_ns() - self._mark_ns
        self._stage_ns[self._stage] += spent
        self._wall_ns += spent
        self._mark_ns += spent

    def _launch(self) -> None:
        if not self._launched:
            self._launched = True
            self._profiler._launched += 1
