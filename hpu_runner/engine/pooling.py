"""The job of turning one text, or a pair, into an embedding or a score."""

from __future__ import annotations

from hpu_runner.engine.job import Job, TokenRun
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request


class PoolingJob(Job):
    def __init__(self, request: Request) -> None:
        super().__init__(request, max_len=len(request.prompt_token_ids))
        self.values: list[float] | None = None

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun]:
        self.error = output.errors.get(runner_id)
        if self.error is None:
            self.values = output.pooled[runner_id].tolist()
        return []
