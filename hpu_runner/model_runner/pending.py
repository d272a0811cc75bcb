"""Steps that were launched or submitted, and not yet read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.model_runner.batch import ModelRunnerOutput
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.requests import RequestTable


class PendingStep:
    """A step that the device may still be running."""

    def __init__(self, wait: Callable[[], ModelRunnerOutput]) -> None:
        self._wait = wait

    def result(self) -> ModelRunnerOutput:
        """Wait for this step, and for any before it. Asking again gives the same output."""
        return self._wait()


class LaunchedStep:
    """A step whose model is running. It must be sampled before the runner's next batch."""

    def __init__(
        self,
        sample: Callable[[Mapping[str, Ints] | None], PendingStep],
        draft_token_ids: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._sample = sample
        # The drafts that it verifies: those of the batch that had room, and the draft model's.
        self.draft_token_ids = draft_token_ids or {}

    def sample(self, bitmasks: Mapping[str, Ints] | None = None) -> PendingStep:
        """Launch the rest of the step. The arrays are copied.

        A request's bitmask is int32 [rows, ceil(vocabulary / 32)], with a row for each position
        that it samples. Token t is allowed if bit t % 32 of word t // 32 is 1. The mask of a
        request that samples nothing in this step is ignored.

        A bad mask raises `RequestError`, and the step can then be sampled again.
        """
        return self._sample(bitmasks)


@dataclass(slots=True)
class _Submitted:
    """A step in the queue, and its output once it is read."""

    number: int
    prepared: PreparedStep
    read: Callable[[int], ModelRunnerOutput]  # takes the number
    output: ModelRunnerOutput | None = None


class UnreadSteps:
    """The queue of unread steps. It holds two: the device keeps one step's tokens, and no more."""

    def __init__(self, table: RequestTable) -> None:
        self._table = table
        self._steps: deque[_Submitted] = deque()
        self._count = 0

    def add(self, prepared: PreparedStep, read: Callable[[int], ModelRunnerOutput]) -> PendingStep:
        self._count += 1
        step = _Submitted(self._count, prepared, read)
        self._steps.append(step)
        return PendingStep(partial(self._deliver, step))

    def make_room(self) -> PreparedStep | None:
        """Read the steps that a new one cannot overlap with. Returns the one that is left."""
        if self._steps:
            self.read_until(0 if self._steps[-1].prepared.read_before_next else 1)
        return self._steps[-1].prepared if self._steps else None

    def read_until(self, left: int) -> None:
        while len(self._steps) > left:
            step = self._steps[0]
            step.output = step.read(step.number)
            self._steps.popleft()

    def _deliver(self, step: _Submitted) -> ModelRunnerOutput:
        while step.output is None:
            self.read_until(len(self._steps) - 1)
        self._table.release(step.number)
        return step.output
