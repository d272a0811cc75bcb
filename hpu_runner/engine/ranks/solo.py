"""The ranks of an engine that has just one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.model_runner.batch import ModelForwardBatch
from hpu_runner.model_runner.pending import LaunchedStep, PendingStep
from hpu_runner.model_runner.runner import ModelRunner


class Solo:
    """A single runner, with the methods of a `Leader`."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self._launched: LaunchedStep | None = None

    def submit(self, batches: Sequence[ModelForwardBatch]) -> PendingStep | None:
        [batch] = batches
        return self.runner.submit(batch)

    def load_lora(self, name: str, folder: str | os.PathLike[str]) -> None:
        self.runner.load_lora(name, folder)

    def unload_lora(self, name: str) -> None:
        self.runner.unload_lora(name)

    def forward(self, batches: Sequence[ModelForwardBatch]) -> Mapping[str, Sequence[int]]:
        [batch] = batches
        self._launched = self.runner.forward(batch)
        return self._launched.draft_token_ids if self._launched else {}

    def sample(self, bitmasks: Sequence[Mapping[str, Ints]]) -> PendingStep | None:
        launched, self._launched = self._launched, None
        return launched.sample(bitmasks[0]) if launched else None

    def stats(self) -> dict[str, Any]:
        return self.runner.stats()

    def close(self) -> None:
        self.runner.close()

    def check_process(self) -> None:
        """A forked child has a whole copy of the runner, and may use it."""
