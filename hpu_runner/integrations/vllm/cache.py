"""The runner's cache groups, as the layers that vLLM plans its block tables by."""

from __future__ import annotations

from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from hpu_runner import ConfigError, ModelRunner
from hpu_runner.integrations.vllm import versions


def cache_layers(runner: ModelRunner) -> dict[str, Any]:
    """One layer for each of the runner's block tables, whose page is a whole block."""
    assert runner.config.block_size
    *others, last = runner.cache_windows
    # vLLM puts as many layers in a group as its rarest kind has. So the last, whose window is the
    # shortest, is made one of a kind: the other windows keep a position more than they need.
    windows = [*(window and window + 1 for window in others), last]
    return {
        f"group.{index}": versions.cache_layer(runner.config.block_size, runner.block_bytes, window)
        for index, window in enumerate(windows)
    }


def cache_bytes(runner: ModelRunner, config: VllmConfig) -> int:
    """The cache's size: no more than the limits can use, unless one was given."""
    if given := config.cache_config.kv_cache_memory_bytes:
        return int(given)
    limits, layers = runner.config, cache_layers(runner).values()
    usable = limits.max_num_seqs * sum(layer.max_memory_usage_bytes(config) for layer in layers)
    if runner.model_info.is_encoder:  # a request holds blocks for one step, and two may be unread
        assert limits.block_size
        in_a_step = limits.max_num_batched_tokens // limits.block_size + limits.max_num_seqs
        usable = min(usable, 2 * in_a_step * runner.block_bytes)
    budget = int(runner.cache_budget() * versions.memory_share(config.cache_config))
    return int(min(usable + runner.block_bytes, budget))  # vLLM never hands out block 0


def allocate_cache(runner: ModelRunner, plan: KVCacheConfig) -> None:
    groups = [group.layer_names for group in plan.kv_cache_groups]
    if groups != [[name] for name in cache_layers(runner)]:
        raise ConfigError(
            f"vLLM regrouped the KV cache as {groups}: give --disable-hybrid-kv-cache-manager"
        )
    runner.allocate_cache(plan.num_blocks)
