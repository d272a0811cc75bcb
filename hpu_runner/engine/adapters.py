"""Adapters in the standalone engine: their names, and the limit on how many run at once."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable
from typing import Protocol

from hpu_runner.engine.task import Task
from hpu_runner.model_runner.adapters import check_name, not_loaded
from hpu_runner.model_runner.sampling_params import SamplingParams


class Loader(Protocol):
    """An engine's ranks."""

    def load_lora(self, name: str, folder: str | os.PathLike[str]) -> None: ...

    def unload_lora(self, name: str) -> object: ...


class AdapterNames:
    """The runner's name for each of the user's.

    Every load gets a new one. So an accepted request ends on the weights that it started with, and
    the prefix cache, whose keys start with that name, never serves it another's blocks.
    """

    def __init__(self, ranks: Loader, at_start: Collection[str]) -> None:
        self.current = {name: name for name in at_start}
        self._ranks, self._at_start, self._loads = ranks, at_start, itertools.count()
        self._retired: set[str] = set()  # the runner keeps them while tasks need them

    def load(self, name: str, folder: str | os.PathLike[str]) -> None:
        check_name(name)
        numbered = (f"{name}#{number}" for number in self._loads)
        new = next(each for each in numbered if each not in self._at_start)
        self._ranks.load_lora(new, folder)
        self.unload(name)
        self.current[name] = new

    def unload(self, name: str) -> bool:
        if old := self.current.pop(name, None):
            self._retired.add(old)
        return old is not None

    def free_unused(self, tasks: Iterable[Task]) -> None:
        for name in sorted(self._retired.difference(task.lora for task in tasks)):
            self._ranks.unload_lora(name)
            self._retired.remove(name)

    def for_runner(self, params: SamplingParams) -> SamplingParams:
        if params.lora is None:
            return params
        if params.lora not in self.current:
            raise not_loaded(params.lora, self.current)
        return params.replace(lora=self.current[params.lora])


class AdapterQuota:
    """Picks the task to admit next, so that running tasks use at most `max_loras` adapters.

    Others may pass the oldest while it waits for a seat, but only `patience` of them.
    """

    def __init__(self, max_loras: int | None, patience: int) -> None:
        self._max_loras, self._patience = max_loras, patience
        self._passed = 0

    def pick(self, waiting: Iterable[Task], running: Iterable[Task]) -> Task | None:
        oldest = next(iter(waiting))
        if oldest.lora is None:
            return oldest
        in_use = {task.lora for task in running} - {None}
        if oldest.lora in in_use or len(in_use) != self._max_loras:
            return oldest
        able = (task for task in waiting if task.lora is None or task.lora in in_use)
        return next(able, None) if self._passed < self._patience else None

    def note_admitted(self, *, was_oldest: bool) -> None:
        self._passed = 0 if was_oldest else self._passed + 1
