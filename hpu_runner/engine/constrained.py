"""Generations that obey a constraint, from their compilation to their end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from hpu_runner.engine.generation import Generation
from hpu_runner.engine.task import Task, TokenRun
from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput
from hpu_runner.text.structured.constraint import Constraint

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_COMPILING = 256  # tasks that wait for a compilation; more are not read


class ConstrainedGeneration(Generation):
    """It ends as soon as nothing can follow its output, without a step for an end token."""

    compiled: Future[LLMatcher]
    constraint: Constraint  # once `start` has it

    def obey(self, kind: str, compiled: Future[LLMatcher], vocab_size: int) -> None:
        self._kind, self.compiled, self._vocab_size = kind, compiled, vocab_size

    def start(self) -> None:
        """Call it when `compiled` is done. If that failed, so does this task."""
        error = self.compiled.exception()
        if isinstance(error, RequestError):
            self.runs = self._finish("error", error.reason)
            return
        matcher = self.compiled.result().deep_copy()
        rolls_back = self._kind != "grammar"  # the library cannot, over Lark's stop and max_tokens
        self.constraint = Constraint(
            matcher, self._end_tokens, self._vocab_size, rolls_back=rolls_back
        )

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        constraint = self.constraint
        kept = constraint.consume(sampled)
        if constraint.error:
            return self._finish("error", f"{self._kind} cannot be followed: {constraint.error}")
        if constraint.is_over:
            output = replace(output, finish_reasons={runner_id: "stop"})
        return super().advance(run, sampled[:kept], output, runner_id)


class ConstrainedTasks:
    """An engine's constrained tasks. They stay out of the scheduler until they are compiled."""

    def __init__(self) -> None:
        self.compiling: list[ConstrainedGeneration] = []
        self.started: list[ConstrainedGeneration] = []

    @property
    def has_room(self) -> bool:
        return len(self.compiling) < _MAX_COMPILING

    def take_compiled(self) -> list[ConstrainedGeneration]:
        """Those that are no longer compiling. One that failed has no runs."""
        done = [task for task in self.compiling if task.compiled.done()]
        for task in done:
            self.compiling.remove(task)
            task.start()
        self.started += done
        return done

    def abandon(self, task: Task) -> None:
        self.compiling = [other for other in self.compiling if other is not task]

    def sampling_in(self, batches: Sequence[ModelForwardBatch]) -> bool:
        """Whether any of them gets a token in this step."""
        self.started = [task for task in self.started if task.runs]
        return any(map(self._sampling, batches))

    def bitmasks(
        self, batch: ModelForwardBatch, drafts: Mapping[str, Sequence[int]]
    ) -> dict[str, Ints]:
        """By runner id. The tasks must have had every earlier step's tokens."""
        return {
            name: task.constraint.bitmask(drafts.get(name, ()))
            for name, task in self._sampling(batch).items()
        }

    def _sampling(self, batch: ModelForwardBatch) -> dict[str, ConstrainedGeneration]:
        return {
            str(run.runner_id): task
            for task in self.started
            for run in task.runs
            if run.runner_id in batch.num_scheduled_tokens and run.computed >= len(run.tokens)
        }
