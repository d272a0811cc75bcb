"""A scheduler for each data-parallel replica, behind the interface of one."""

from __future__ import annotations

from dataclasses import dataclass

from hpu_runner.engine.job import Job
from hpu_runner.engine.scheduler import Scheduler
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput


@dataclass(kw_only=True)
class ReplicaBatches(ModelForwardBatch):
    batches: list[ModelForwardBatch]  # by data rank


class Replicas:
    """The schedulers must give their requests ids that differ from one another's."""

    def __init__(self, schedulers: list[Scheduler]) -> None:
        self._schedulers = schedulers

    @property
    def num_waiting(self) -> int:
        return min(scheduler.num_waiting for scheduler in self._schedulers)

    @property
    def num_jobs(self) -> int:
        return sum(scheduler.num_jobs for scheduler in self._schedulers)

    @property
    def preemptions(self) -> int:
        return sum(scheduler.preemptions for scheduler in self._schedulers)

    @property
    def prefix_cache_hit_tokens(self) -> int:
        return sum(scheduler.prefix_cache_hit_tokens for scheduler in self._schedulers)

    def add(self, job: Job) -> None:
        min(self._schedulers, key=lambda each: (each.num_waiting, each.num_jobs)).add(job)

    def remove(self, job: Job) -> None:
        for scheduler in self._schedulers:
            scheduler.remove(job)

    def schedule(self) -> ModelForwardBatch | None:
        batches = [scheduler.schedule() for scheduler in self._schedulers]
        if not any(batches):
            return None
        return ReplicaBatches(batches=[batch or ModelForwardBatch() for batch in batches])

    def update(self, output: ModelRunnerOutput) -> list[Job]:
        return [job for scheduler in self._schedulers for job in scheduler.update(output)]
