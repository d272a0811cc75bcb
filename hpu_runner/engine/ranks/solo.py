"""The ranks of an engine that has just one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from hpu_runner.model_runner.batch import ModelForwardBatch
from hpu_runner.model_runner.pending import PendingStep
from hpu_runner.model_runner.runner import ModelRunner


class Solo:
    """A single runner, with the methods of a `Leader`."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    def submit(self, batches: Sequence[ModelForwardBatch]) -> PendingStep | None:
        [batch] = batches
        return self.runner.submit(batch)

    def load_lora(self, name: str, folder: str | os.PathLike[str]) -> None:
        self.runner.load_lora(name, folder)

    def unload_lora(self, name: str) -> None:
        self.runner.unload_lora(name)

    def stats(self) -> dict[str, Any]:
        return self.runner.stats()

    def close(self) -> None:
        self.runner.close()

    def check_process(self) -> None:
        """A forked child has a whole copy of the runner, and may use it."""
