"""vLLM's flags that the runner cannot honour. None is passed over in silence.

One that asks for a feature, a kernel or a device is refused. One that only tunes how vLLM's own
model is compiled, loaded or watched is named in a warning, since most scripts carry some.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from pydantic.fields import FieldInfo
from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from hpu_runner import ConfigError
from hpu_runner.integrations.vllm import versions

_logger = init_logger("vllm.hpu_runner")

# By part of vLLM's configuration, the keys that have to keep their defaults. Each is also a flag.
_REFUSED = {
    "model_config": "logprobs_mode logits_processors enable_prompt_embeds use_fp64_gumbel "
    "enable_trace_replay return_sampling_mask hf_config_path model_impl model_class_overrides",
    "cache_config": "prefix_match_unit kv_sharing_fast_prefill",
    "lora_config": "default_mm_loras enable_tower_connector_lora",
    "load_config": "model_loader_extra_config",
    "kernel_config": "moe_backend linear_backend sparse_indexer_topk_backend ir_op_priority",
    "parallel_config": "enable_eplb enable_dbo ubatch_size enable_batch_sharded_sampling "
    "expert_placement_strategy enable_fault_tolerance",
}
# The runner reads config.json itself. These only tell vLLM what kind of model it serves.
_OVERRIDES = {"architectures", "classifier_from_token", "is_original_qwen3_reranker"}
_OVERRIDES |= {"is_matryoshka", "matryoshka_dimensions"}
_POOLER_KEYS = "logit_mean logit_sigma step_tag_id returned_token_ids"
_DRAFT_KEYS = (
    "rejection_sample_method draft_sample_method num_speculative_tokens_per_batch_size "
    "quantization kv_cache_dtype moe_backend attention_backend"
)
_WITHOUT_EFFECT = {
    "model_config": "enforce_eager",
    "cache_config": "kv_cache_dtype_skip_layers",
    "lora_config": "fully_sharded_loras specialize_active_lora",
    "load_config": "safetensors_load_strategy safetensors_prefetch_num_threads "
    "safetensors_prefetch_block_size ignore_patterns pt_load_map_location",
    "kernel_config": "enable_flashinfer_autotune",
    "parallel_config": "distributed_timeout_seconds cpu_distributed_timeout_seconds "
    "enable_ep_weight_filter",
    "observability_config": "cudagraph_metrics enable_layerwise_nvtx_tracing jit_monitor_mode "
    "jit_monitor_verbose",
}


def check_flags(config: VllmConfig) -> None:
    """Call it before vLLM fills in its defaults, which would look like the user's choices."""
    if refused := [*_features(config), *_changed_flags(config, _REFUSED, versions.REFUSED_FLAGS)]:
        raise ConfigError(f"hpu-runner does not support {'; '.join(refused)}")
    idle = _changed_flags(config, _WITHOUT_EFFECT, versions.IDLE_FLAGS)
    if config.parallel_config.nnodes == 1 and _changed(config.parallel_config, "master_addr"):
        idle.append("--master-addr (without --nnodes)")
    if _changed(config, "optimization_level"):
        idle.append("--optimization-level")
    # --enforce-eager has already written itself into that part.
    if not config.model_config.enforce_eager and (keys := _own_keys(config.compilation_config)):
        idle.append(f"--compilation-config ({', '.join(keys)})")
    if idle:
        _logger.warning("These have no effect under hpu-runner: %s", "; ".join(idle))


def _features(config: VllmConfig) -> list[str]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    offload, profiler = config.offload_config, config.profiler_config.profiler
    pooler_keys = _changed(model.pooler_config, _POOLER_KEYS)
    draft_keys = _changed(config.speculative_config, _DRAFT_KEYS)
    in_use = {
        f"--speculative-config ({', '.join(draft_keys)})": draft_keys,
        "--lora-target-modules": config.lora_config and config.lora_config.target_modules,
        "watermarking": config.watermark_config,
        "--diffusion-config or --engram-config": config.diffusion_config or config.engram_config,
        "models that take images, audio or video (for text, name the language model's class in "
        """--hf-overrides '{"architectures": [...]}')""": model.is_multimodal_model,
        f"--hf-overrides other than {', '.join(sorted(_OVERRIDES))}": (
            callable(model.hf_overrides) or set(model.hf_overrides or ()) - _OVERRIDES
        ),
        f"--pooler-config ({', '.join(pooler_keys)})": pooler_keys,
        "encoder-decoder models (use hpu-runner generate)": model.is_encoder_decoder,
        "--quantization-config": model.quantization_config,
        "--attention-backend or --attention-config": _own_keys(config.attention_config),
        f"--config-format {model.config_format}": model.config_format not in ("auto", "hf"),
        f"--load-format {config.load_config.load_format}": (
            config.load_config.load_format not in ("auto", "hf", "safetensors")
        ),
        "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "updating or sharing weights": (
            config.weight_transfer_config or versions.shares_weights(config)
        ),
        "transferring or offloading the KV cache": (
            config.kv_transfer_config or config.ec_transfer_config or cache.kv_offloading_size
        ),
        "--device-ids (give device_id in --additional-config)": parallel.assigned_physical_gpu_ids,
        f"--all2all-backend {parallel.all2all_backend}": (
            parallel.all2all_backend not in ("auto", "allgather_reducescatter")
        ),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism (start several servers)": parallel.data_parallel_size > 1,
        "context parallelism": (
            parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1
        ),
        f"--distributed-executor-backend {parallel.distributed_executor_backend}": (
            parallel.distributed_executor_backend not in ("uni", "mp")
        ),
        "VLLM_USE_RUST_FRONTEND": envs.VLLM_USE_RUST_FRONTEND,
        "--scheduler-cls": config.scheduler_config.scheduler_cls,
        f"the {profiler} profiler (ask for torch)": profiler not in (None, "torch"),
    }
    return [feature for feature, used in in_use.items() if used]


def _changed_flags(config: VllmConfig, *tables: dict[str, str]) -> list[str]:
    return [
        f"--{key.replace('_', '-')}" + (f" {value}" if isinstance(value, str) else "")
        for keys_by_part in tables
        for part, keys in keys_by_part.items()
        for key, value in _changed(getattr(config, part), keys).items()
    ]


def _own_keys(part: Any) -> list[str]:
    """The keys in which `part` differs from one that was made without arguments."""
    plain, keys = type(part)(), [field.name for field in dataclasses.fields(part) if field.init]
    own = (key for key in keys if getattr(part, key) != getattr(plain, key))
    return [key for key in own if key not in versions.FILLED_IN]


def _changed(part: Any, keys: str) -> dict[str, Any]:
    """The settings among the words of `keys` that `part` does not have at their defaults."""
    if part is None:
        return {}
    fields = {field.name: field for field in dataclasses.fields(part)}
    values = {key: getattr(part, key) for key in keys.split()}
    return {key: value for key, value in values.items() if value != _default(fields[key])}


def _default(field: dataclasses.Field[Any]) -> Any:
    declared: Any = field.default if isinstance(field.default, FieldInfo) else field
    return declared.default_factory() if callable(declared.default_factory) else declared.default
