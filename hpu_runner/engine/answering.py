"""From prompts to the step loop's tasks, and from those tasks back to each prompt's deltas."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from hpu_runner.engine.choices import Choices
from hpu_runner.engine.generation import Generation
from hpu_runner.engine.intake import Intake, Prompt, or_refusal
from hpu_runner.engine.loop import StepLoop
from hpu_runner.engine.results import Delta, Result
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams


class _Owner(NamedTuple):
    """The prompt that a task answers."""

    prompt: int
    choices: Choices | None = None
    choice: int = 0


def answer(
    loop: StepLoop,
    intake: Intake,
    prompts: Iterable[Prompt | None],
    params: Iterator[SamplingParams],
    *,
    partial: bool,
) -> Generator[Delta, None, None]:
    """The deltas of `Engine.stream`."""
    owners: dict[int, _Owner] = {}  # by the loop's index of a task
    task_indices, prompt_indices = itertools.count(), itertools.count()

    def tasks() -> Iterator[Generation | RequestError | None]:
        for prompt in prompts:
            if prompt is None:
                yield None
                continue
            own = next(params, None)
            for owner, task in _tasks_of(intake, next(prompt_indices), prompt, own):
                if isinstance(task, Generation):
                    # Which beam is best is known only at the end.
                    task.streams = partial and task.width == 1 and owner.choices is None
                owners[next(task_indices)] = owner
                yield task

    with closing(loop.run(tasks())) as news:
        for index, task in news:
            prompt, choices, choice = owners[index]
            if isinstance(task, RequestError):
                delta = _refusal(prompt, task)
            else:
                delta = task.take_delta(prompt)
            if delta.result:
                del owners[index]
            if whole := choices.add(choice, delta) if choices else delta:
                yield whole


def _tasks_of(
    intake: Intake, index: int, prompt: Prompt, params: object
) -> Iterator[tuple[_Owner, Generation | RequestError]]:
    if not isinstance(params, SamplingParams):
        yield _Owner(index), RequestError(f"expected SamplingParams, got {type(params).__name__}")
    elif params.n is None:
        yield _Owner(index), or_refusal(intake.generation, prompt, params)
    elif isinstance(choices := or_refusal(Choices, intake, prompt, params), RequestError):
        yield _Owner(index), choices
    else:
        for number in range(choices.count):  # each is made only when the engine has room for it
            yield _Owner(index, choices, number), or_refusal(choices.generation, number)


def _refusal(index: int, error: RequestError) -> Delta:
    result = Result(token_ids=[], text=None, finish_reason="error", error=error.reason)
    return Delta(index, [], None, result)
