"""Turns one text, or a pair, into an embedding or a score."""

from __future__ import annotations

from hpu_runner.engine.model_defaults import sigmoid
from hpu_runner.engine.task import Task, TokenRun
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request


class PoolingTask(Task):
    """One pass through an encoder. With `as_probability`, its values go through a sigmoid."""

    def __init__(self, request: Request, as_probability: bool) -> None:
        super().__init__(request, max_len=len(request.prompt_token_ids))
        self._as_probability = as_probability
        self.values: list[float] | None = None

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun]:
        self.error = output.errors.get(runner_id)
        if self.error is None:
            values = output.pooled[runner_id].tolist()
            self.values = list(map(sigmoid, values)) if self._as_probability else values
        return []
