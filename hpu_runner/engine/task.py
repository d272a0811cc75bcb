"""What the scheduler schedules: a task, and the sequences of tokens that it runs."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace

from hpu_runner.engine.block_tables import BlockTables
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request


@dataclass(slots=True, eq=False)
class TokenRun:
    """One row of the runner: a request, or one of its beams."""

    task: Task
    tokens: list[int]  # the prompt, then the output that has been read
    max_len: int  # the runner has no more to do once there are this many
    # The rest is the scheduler's.
    runner_id: str | None = None  # set while it is in the runner, and new each time it joins
    computed: int = 0  # positions that are in the cache once the submitted steps have run
    blocks: BlockTables = field(default_factory=BlockTables)

    def fork(self, token: int) -> TokenRun:
        """A run that continues with `token`, in the same blocks, for one step."""
        tokens = [*self.tokens, token]
        return replace(
            self, tokens=tokens, max_len=len(tokens) + 1, runner_id=None, blocks=self.blocks.copy()
        )


class Task:
    """One request of a user. Its runs are admitted and preempted together."""

    def __init__(self, request: Request, max_len: int, width: int = 1) -> None:
        self.request = request  # what the runner is told, but for the id and the progress
        self.lora = request.sampling_params.lora
        self.width = width  # most runs at once
        self.runs = [TokenRun(self, list(request.prompt_token_ids), max_len)]  # none once done
        self.error: str | None = None
        self.streams = False  # whether its owner wants to hear of each token
        self.cacheable = sys.maxsize  # the positions that the prefix cache may be told of

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        """Take a run's part of a step's output.

        Returns the runs that replace the task's present ones (none ends the task), or None.
        """
        raise NotImplementedError

    def reusable_tokens(self, run: TokenRun) -> int:
        """How many positions may come from the prefix cache. The last must run, to give logits."""
        return len(run.tokens) - 1

    def resume(self, computed: int) -> None:
        """Called on admission, also after a preemption: the task goes on from this position."""
