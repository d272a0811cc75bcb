"""Recorded steps as traffic for the bucket planner, which `profiling` knows nothing of."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.buckets.fitting import as_run
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.shapes import Limits, StepShape
from hpu_runner.profiling.reports.steps import Steps, group_rows
from hpu_runner.profiling.reports.summary import Data, padding_shares, recorded_padding


@dataclass(frozen=True)
class Traffic:
    limits: Limits
    needs: dict[StepShape, int]  # how many steps had each real shape
    recorded_padding: Data

    @classmethod
    def of(cls, steps: Steps) -> Traffic:
        if (details := steps.details) is None:
            raise ConfigError(
                "a text log has only padded sizes, and a plan needs the real ones: give the "
                ".jsonl records that this runner writes beside its log"
            )
        first, *others = details.limits
        for other in others:
            key = next(key for key in first if first[key] != other[key])
            raise ConfigError(
                f"these steps come from runs with different limits ({key} {first[key]} and "
                f"{other[key]}), and a plan is for one set: record each to a file of its own"
            )
        shapes, ids = group_rows(details.real)
        counts = zip(shapes.tolist(), np.bincount(ids).tolist(), strict=True)
        needs = {StepShape(*shape): count for shape, count in counts if any(shape)}
        return cls(Limits(**first), needs, recorded_padding(steps, details))

    def replay(self, plan: BucketPlan) -> Data:
        """The padding that these steps would have under `plan`."""
        counts = np.array(list(self.needs.values()), np.int64)
        real = np.array(list(self.needs), np.int64).reshape(-1, 4)
        run = np.array([as_run(plan, need) for need in self.needs], np.int64).reshape(-1, 4)
        return padding_shares(counts @ real, counts @ run)
