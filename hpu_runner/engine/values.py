"""Runs the tasks that generate nothing, and end with some values: pooling and scoring."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from hpu_runner.engine.intake import or_refusal
from hpu_runner.engine.loop import StepLoop
from hpu_runner.engine.pooling import PoolingTask
from hpu_runner.engine.scoring import InTurn, Scoring, in_turns
from hpu_runner.errors import RequestError

MakeTask = Callable[[Any], PoolingTask | Scoring]


class Outcome(NamedTuple):
    """What came of one input."""

    values: Any
    error: str | None
    prompt_tokens: int = 0


def values_as_done(
    loop: StepLoop, make: MakeTask, inputs: Iterable[object]
) -> Generator[tuple[int, Outcome], None, None]:
    """Each input's index and outcome, as it ends."""
    indices: dict[object, int] = {}  # by task

    def tasks() -> Iterator[PoolingTask | Scoring | RequestError]:
        for index, each in enumerate(inputs):
            task = or_refusal(make, each)
            indices[task] = index
            yield task

    retention = loop.scheduler.schedulers[0].pool.retention
    with closing(loop.run(in_turns(tasks(), retention))) as news:
        for _, done in news:
            if isinstance(done, RequestError):
                yield indices.pop(done), Outcome(None, done.reason)
                continue
            for task in done.pairs if isinstance(done, InTurn) else [done]:
                length = len(task.request.prompt_token_ids)
                yield indices.pop(task), Outcome(task.values, task.error, length)
