"""A profile that is asked for while serving, as by vLLM's `/start_profile`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from hpu_runner.profiling.flags import DEFAULT_LOG, Flags
from hpu_runner.profiling.record import Run, TimedStep
from hpu_runner.profiling.trace import Trace
from hpu_runner.profiling.writer import ProfileWriter


class Session:
    """A log and a trace of some steps, in one folder. The log numbers them from 0."""

    def __init__(self, folder: Path, steps: range, run: Run, flags: Flags) -> None:
        self._steps = steps
        self.trace = Trace(steps, folder, run.rank)
        log = folder / Path(DEFAULT_LOG).name
        self._writer = ProfileWriter(log, run, flags.max_file_bytes, flags.older_files)

    def record(self, step: TimedStep) -> bool:
        """Log a step that has ended, if it is one of the session's. True after the last of them."""
        if step.number in self._steps:
            self._writer.put(replace(step, number=step.number - self._steps.start))
        return step.number + 1 >= self._steps.stop

    def close(self) -> None:
        self._writer.close()
        self.trace.stop()
