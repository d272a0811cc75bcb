"""A model's cache under settings that no runner has yet: for estimates, and for advice."""

from __future__ import annotations

from dataclasses import dataclass

from hpu_runner.config import RunnerConfig
from hpu_runner.model_runner import sizing
from hpu_runner.model_runner.retention import Retention
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.groups import Ranks


def first_rank(config: RunnerConfig) -> Ranks:
    sizes = config.tensor_parallel_size, config.data_parallel_size
    return Ranks.laid_out(0, *sizes, config.enable_expert_parallel, config.nnodes)


@dataclass(frozen=True)
class CacheShape:
    """A model's cache as one kind of engine has it, under any resolved config."""

    checkpoint: Checkpoint
    table_per_group: bool

    def layout(self, config: RunnerConfig) -> CacheLayout:
        return self.checkpoint.cache_layout(
            first_rank(config), config.max_model_len, table_per_group=self.table_per_group
        )

    def retention(self, config: RunnerConfig) -> Retention:
        windows = self.layout(config).windows if self.table_per_group else (None,)
        return Retention(sizing.limits_of(config).block_size, windows)

    def blocks_at_full_length(self, config: RunnerConfig) -> int:
        return self.retention(config).blocks_for(sizing.limits_of(config).max_model_len)
