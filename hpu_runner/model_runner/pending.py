"""Steps that were submitted and not yet read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hpu_runner.model_runner.batch import ModelRunnerOutput
from hpu_runner.model_runner.prepare import Prepared
from hpu_runner.model_runner.sampler import Sampler
from hpu_runner.model_runner.schedule import Schedule
from hpu_runner.model_runner.shared_inputs import SharedInputs


class PendingStep:
    """A step that the device may still be running."""

    def __init__(self, wait: Callable[[], ModelRunnerOutput]) -> None:
        self._wait = wait

    def result(self) -> ModelRunnerOutput:
        """Wait for this step, and for any before it. Asking again gives the same output."""
        return self._wait()


@dataclass(slots=True)
class _Submitted:
    prepared: Prepared
    read: Callable[[], ModelRunnerOutput]
    output: ModelRunnerOutput | None = None


class UnreadSteps:
    """At most two: the device keeps the tokens of one step for the next, and no more."""

    def __init__(self, inputs: SharedInputs, sampler: Sampler) -> None:
        self._inputs, self._sampler = inputs, sampler
        self._steps: deque[_Submitted] = deque()

    def add(self, prepared: Prepared, read: Callable[[], ModelRunnerOutput]) -> PendingStep:
        step = _Submitted(prepared, read)
        self._steps.append(step)
        return PendingStep(partial(self._deliver, step))

    @property
    def last(self) -> Prepared | None:
        return self._steps[-1].prepared if self._steps else None

    def read_what_blocks(self, plan: Schedule) -> bool:
        """Read the steps that `plan` cannot overlap with. Returns whether there were any."""
        if not (last := self.last):
            return False
        # Penalties and bad words depend on the last token, and are worked out on the host.
        needs_host = last.step.pooled or self._sampler.reads_output[plan.decode.slots].any()
        return self.read_until(0 if needs_host else 1)

    def read_until(self, left: int) -> bool:
        any_read = len(self._steps) > left
        while len(self._steps) > left:
            step = self._steps[0]
            step.output = step.read()
            self._steps.popleft()
        return any_read

    def _deliver(self, step: _Submitted) -> ModelRunnerOutput:
        while step.output is None:
            self.read_until(len(self._steps) - 1)
        self._inputs.release_retired(step.output)
        return step.output
