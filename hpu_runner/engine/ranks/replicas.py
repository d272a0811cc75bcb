"""The schedulers of an engine, one for each data-parallel replica."""

from __future__ import annotations

from hpu_runner.engine.scheduler import Scheduler
from hpu_runner.engine.task import Task
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput


class Replicas:
    """Deals tasks to the replicas' schedulers, and gathers their batches. Often there is one."""

    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers

    @property
    def num_waiting(self) -> int:
        return min(scheduler.num_waiting for scheduler in self.schedulers)

    @property
    def num_tasks(self) -> int:
        return sum(scheduler.num_tasks for scheduler in self.schedulers)

    @property
    def has_drafts(self) -> bool:
        return any(scheduler.has_drafts for scheduler in self.schedulers)

    @property
    def preemptions(self) -> int:
        return sum(scheduler.preemptions for scheduler in self.schedulers)

    @property
    def prefix_cache_hit_tokens(self) -> int:
        return sum(scheduler.prefix_cache_hit_tokens for scheduler in self.schedulers)

    def add(self, task: Task) -> None:
        min(self.schedulers, key=lambda each: (each.num_waiting, each.num_tasks)).add(task)

    def remove(self, task: Task) -> None:
        for scheduler in self.schedulers:
            scheduler.remove(task)

    def schedule(self) -> list[ModelForwardBatch]:
        """The next step's batch for each replica, or no batches if none has anything to do."""
        batches = [scheduler.schedule() for scheduler in self.schedulers]
        return [batch or ModelForwardBatch() for batch in batches] if any(batches) else []

    def update(self, output: ModelRunnerOutput) -> list[Task]:
        return [task for scheduler in self.schedulers for task in scheduler.update(output)]
