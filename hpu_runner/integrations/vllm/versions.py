"""Everything that differs between the releases of vLLM that the plugin takes."""

from __future__ import annotations

from typing import Any

import torch
import vllm
from vllm.config import CacheConfig, VllmConfig
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers

_OLD = vllm.__version__.startswith("0.30.")

# The flags that only one release has, in the form of `flags.py`.
if _OLD:
    REFUSED_FLAGS = {"model_config": "enable_return_routed_experts"}
    IDLE_FLAGS = {"model_config": "disable_cascade_attn"}
else:
    REFUSED_FLAGS = {
        "model_config": "masked_token_ids checkpoint_prepare_on_startup",
        "aux_output_config": "enable_return_routed_experts",
        "parallel_config": "enable_hc_sp",
        "scheduler_config": "async_scheduling_depth",
    }
    IDLE_FLAGS = {
        "kernel_config": "monokernel",
        "load_config": "release_weight_page_cache shuffle_safetensors_files",
    }

# Keys of a part of the configuration that vLLM has filled in before the plugin checks them.
FILLED_IN = () if _OLD else ("use_breakable_cudagraph",)

# Options of a request that only one release has, and that the runner cannot honour.
REFUSED_OPTIONS = () if _OLD else ("prompt_logprob_token_ids", "prompt_logprob_start")


def shares_weights(config: VllmConfig) -> bool:
    return not _OLD and config.model_share_config is not None


def settle_config(config: VllmConfig) -> None:
    """Turn off what is on by default, and only vLLM's own worker can do."""
    if not _OLD:
        config.cache_config.enable_extensible_kv_cache = False


def memory_share(cache: CacheConfig) -> float:
    """--gpu-memory-utilization, or its default."""
    return float(cache.gpu_memory_utilization if _OLD else cache.resolved_gpu_memory_utilization)


def cache_layer(block_size: int, block_bytes: int, window: int | None) -> Any:
    """What vLLM wants to know of a layer. It never touches the cache, so only the sizes matter."""
    sizes = {"block_size": block_size, "page_size_padded": block_bytes}
    sizes |= {"num_kv_heads": 1, "head_size": 1, "dtype": torch.uint8}
    if _OLD and window:
        return kv_cache_interface.SlidingWindowSpec(**sizes, sliding_window=window)
    if _OLD:
        return kv_cache_interface.FullAttentionSpec(**sizes)
    spec = kv_cache_interface.AttentionSpec(**sizes, dcp_sharded=False)
    if window:
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    return managers.FullAttentionManager.layer_config(spec)


def request_order(request_ids: list[str]) -> dict[str, Any]:
    """The fields of a `ModelRunnerOutput` that say whose each row is."""
    if _OLD:
        places = {request_id: place for place, request_id in enumerate(request_ids)}
        return {"req_ids": request_ids, "req_id_to_index": places}
    return {"req_ids": request_ids}


def second_text(compressed_token_type_ids: Any, length: int) -> range:
    """The positions of a pair's prompt whose token type is 1."""
    if _OLD:
        return range(compressed_token_type_ids, length)
    return range(*compressed_token_type_ids)


class WorkerOfEitherRelease:
    """The worker's methods that only one release calls, in terms of those that both do."""

    def get_kv_cache_layer_configs(self: Any) -> Any:
        return self.get_kv_cache_spec()

    def discard(self, tags: tuple[str, ...]) -> None:
        """Nothing to do: like `sleep`, it keeps the memory."""

    def probe_forward(self: Any) -> None:
        """The check of an idle engine's readiness."""
        self.run_one_token()
