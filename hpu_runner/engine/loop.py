"""The engine's loop: the scheduler's batches go to the runner, and its outputs go back."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, cast

from hpu_runner.engine import interrupt
from hpu_runner.engine.constrained import ConstrainedGeneration, ConstrainedTasks
from hpu_runner.engine.ranks.replicas import Replicas
from hpu_runner.engine.task import Task
from hpu_runner.errors import RequestError, RunnerError

if TYPE_CHECKING:
    from hpu_runner.engine.ranks.leader import Leader
    from hpu_runner.engine.ranks.solo import Solo
    from hpu_runner.model_runner.batch import ModelForwardBatch
    from hpu_runner.model_runner.pending import PendingStep

T = TypeVar("T", bound=Task)

_IDLE_SECONDS = 0.001


@dataclass
class _Call:
    """One caller's unfinished tasks. Several callers' iterators can be open at once."""

    indices: dict[Task, int] = field(default_factory=dict)
    news: dict[Task, None] = field(default_factory=dict)


class StepLoop:
    """Runs steps for as long as some caller waits for a task."""

    def __init__(self, ranks: Solo | Leader, scheduler: Replicas) -> None:
        self.ranks = ranks
        self.runner = runner = ranks.runner
        self.scheduler = scheduler
        self._overlap = runner.config.enable_overlap
        self._max_waiting = runner.config.max_num_seqs
        self._unread: PendingStep | None = None
        self._calls: dict[Task, _Call] = {}
        self._constrained = ConstrainedTasks()
        self._abandoned: list[Task] = []
        self._in_step = False  # stays set if a step raises: the cache is then in an unknown state
        self._closed = False

    def run(
        self, tasks: Iterable[T | RequestError | None]
    ) -> Generator[tuple[int, T | RequestError], None, None]:
        """Yields (index, task) when a task ends or has tokens to stream, and refusals as they are.

        `tasks` is read only as far as the next step could use. None means that none is ready yet.
        """
        call, source, count, more = _Call(), iter(tasks), 0, True
        pid = os.getpid()

        def has_room() -> bool:
            queue_is_short = more and self.scheduler.num_waiting < self._max_waiting
            return queue_is_short and self._constrained.has_room

        try:
            while more or call.indices:
                with interrupt.interruptible():  # the caller has had all that has finished
                    self._check_usable()
                while has_room():
                    try:
                        with interrupt.interruptible():
                            task = next(source)
                    except StopIteration:
                        more = False
                        break
                    if task is None:
                        break
                    if isinstance(task, RequestError):
                        yield count, task
                    else:
                        call.indices[task], self._calls[task] = count, call
                        self._add(task)
                    count += 1
                busy = self._step_until(lambda: bool(call.news) or has_room())
                if not busy and (more or self._constrained.compiling):
                    time.sleep(_IDLE_SECONDS)
                while call.news:
                    ready, _ = call.news.popitem()
                    index = call.indices[ready] if ready.runs else call.indices.pop(ready)
                    yield index, cast(T, ready)
        finally:
            self._abandoned += call.indices
            if os.getpid() == pid:  # a forked child that exits should run no step
                self._settle()

    @contextmanager
    def between_steps(self) -> Iterator[Iterable[Task]]:
        """Surrounds other calls to the ranks. Gives the tasks that have yet to end."""
        self._check_usable()
        with interrupt.held():
            yield list(self._calls)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.ranks.close()

    def _add(self, task: Task) -> None:
        if isinstance(task, ConstrainedGeneration):
            self._constrained.compiling.append(task)
            if task.compiled.done():
                self._start_compiled()
        else:
            self.scheduler.add(task)

    def _start_compiled(self) -> None:
        for task in self._constrained.take_compiled():
            if task.runs:
                self.scheduler.add(task)
            else:
                self._calls.pop(task).news[task] = None

    def _step_until(self, enough: Callable[[], bool]) -> bool:
        """At least one step. Returns whether the last had anything to do."""
        # A step that was cut short would leave the cache half written.
        with interrupt.held():  # once for many steps: it takes tens of microseconds
            while busy := self._step():
                if interrupt.is_due() or enough():
                    break
        return busy

    def _step(self) -> bool:
        """Returns whether there was anything to do."""
        self._check_usable()
        self._in_step = True
        self._drop_abandoned()
        if self._constrained.compiling:
            self._start_compiled()
        # Drafts follow a request's newest token, so nothing overlaps with a step that has some.
        drafting = self.scheduler.has_drafts
        batches = [] if drafting and self._unread else self.scheduler.schedule()
        to_read = self._submit(batches) if batches else None
        if self._unread or (self._overlap and not drafting):
            to_read, self._unread = self._unread, to_read
        self._read(to_read)
        self._in_step = False
        return bool(batches) or to_read is not None

    def _submit(self, batches: list[ModelForwardBatch]) -> PendingStep | None:
        constrained = self._constrained
        if not (constrained.started and constrained.sampling_in(batches)):
            return self.ranks.submit(batches)
        drafts = self.ranks.forward(batches)
        unread, self._unread = self._unread, None
        self._read(unread)  # the masks depend on its tokens
        return self.ranks.sample([constrained.bitmasks(batch, drafts) for batch in batches])

    def _read(self, step: PendingStep | None) -> None:
        if step is not None:
            # Reversed, because `run` pops the news from the end.
            for task in reversed(self.scheduler.update(step.result())):
                call = self._calls[task] if task.runs else self._calls.pop(task)
                call.news[task] = None

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            task = self._abandoned.pop()
            self._calls.pop(task, None)
            self._constrained.abandon(task)
            self.scheduler.remove(task)

    def _settle(self) -> None:
        """Leave nothing of a finished caller's behind, in the scheduler or in the runner."""
        if self._in_step or self._closed:  # the garbage collector can get here at any time
            return
        with interrupt.held():
            self._drop_abandoned()
            while not self.scheduler.num_tasks and self._step():
                pass

    def _check_usable(self) -> None:
        if self._closed:
            raise RunnerError("this engine is closed")
        self.ranks.check_process()
        if self._in_step:
            raise RunnerError(
                "this engine is in the middle of a step, which failed, was interrupted twice "
                "or runs in another thread; make a new engine, and use it from one thread"
            )
