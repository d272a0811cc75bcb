"""Turns one text, or a pair, into an embedding, a score or the probabilities of labels."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hpu_runner.engine.task import Task, TokenRun
from hpu_runner.forward_meta.meta import Floats
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request

Finish = Callable[[Floats], Floats]  # from what the runner pooled to the result


class PoolingTask(Task):
    """One prompt that generates nothing. With `averages`, none of it can come from the cache."""

    def __init__(self, request: Request, finish: Finish, *, averages: bool) -> None:
        super().__init__(request, max_len=len(request.prompt_token_ids))
        self._finish, self._averages = finish, averages
        self.values: list[float] | None = None

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        self.error = output.errors.get(runner_id)
        if self.error is None:
            if runner_id not in output.pooled:
                return None  # a chunk
            self.values = self._finish(output.pooled[runner_id]).tolist()
        return []

    def reusable_tokens(self, run: TokenRun) -> int:
        return 0 if self._averages else super().reusable_tokens(run)


def sigmoid(logits: Floats) -> Floats:
    x = logits.astype(float)
    values: Floats = np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))  # neither power can overflow
    return values


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits.astype(float) - logits.max())
    values: Floats = powers / powers.sum()
    return values
