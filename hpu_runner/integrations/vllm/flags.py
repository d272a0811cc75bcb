"""vLLM's flags that the runner cannot honour. None is passed over in silence.

One that asks for a feature, a kernel or a device is refused. One that only tunes how vLLM's own
model is compiled, loaded or watched is named in a warning, since most scripts carry some.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from pydantic.fields import FieldInfo
from vllm.config import VllmConfig
from vllm.logger import init_logger

from hpu_runner import ConfigError
from hpu_runner.forward_meta.sampling import MAX_LOGPROBS

_logger = init_logger("vllm.hpu_runner")

# By part of vLLM's configuration, the keys that have to keep their defaults. Each is also a flag.
_REFUSED = {
    "model_config": "logprobs_mode logits_processors enable_prompt_embeds use_fp64_gumbel "
    "enable_return_routed_experts enable_trace_replay return_sampling_mask hf_overrides "
    "hf_config_path model_impl model_class_overrides",
    "cache_config": "prefix_match_unit kv_sharing_fast_prefill",
    "load_config": "model_loader_extra_config",
    "kernel_config": "moe_backend linear_backend sparse_indexer_topk_backend ir_op_priority",
    "parallel_config": "enable_eplb enable_dbo ubatch_size enable_batch_sharded_sampling "
    "all2all_backend expert_placement_strategy enable_fault_tolerance",
}
_WITHOUT_EFFECT = {
    "model_config": "enforce_eager",
    "cache_config": "kv_cache_dtype_skip_layers",
    "load_config": "safetensors_load_strategy safetensors_prefetch_num_threads "
    "safetensors_prefetch_block_size ignore_patterns pt_load_map_location",
    "kernel_config": "enable_flashinfer_autotune",
    "parallel_config": "distributed_timeout_seconds cpu_distributed_timeout_seconds "
    "enable_ep_weight_filter master_addr",
    "observability_config": "cudagraph_metrics enable_layerwise_nvtx_tracing jit_monitor_mode "
    "jit_monitor_verbose",
}


def check_flags(config: VllmConfig) -> None:
    """Call it before vLLM fills in its defaults, which would look like the user's choices."""
    if refused := [*_features(config), *_changed_flags(config, _REFUSED)]:
        raise ConfigError(f"hpu-runner does not support {'; '.join(refused)}")
    idle = _changed_flags(config, _WITHOUT_EFFECT)
    if _changed(config, ["optimization_level"]):
        idle.append("--optimization-level")
    # --enforce-eager has already written itself into that part.
    if not config.model_config.enforce_eager and (keys := _own_keys(config.compilation_config)):
        idle.append(f"--compilation-config ({', '.join(keys)})")
    if idle:
        _logger.warning("These have no effect under hpu-runner: %s", "; ".join(idle))


def _features(config: VllmConfig) -> list[str]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    offload, dtype = config.offload_config, str(model.dtype).removeprefix("torch.")
    in_use = {
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "watermarking": config.watermark_config,
        "--diffusion-config or --engram-config": config.diffusion_config or config.engram_config,
        "models that take images, audio or video": model.is_multimodal_model,
        "pooling models (use hpu-runner embed or rerank)": model.runner_type != "generate",
        "encoder-decoder models (use hpu-runner generate)": model.is_encoder_decoder,
        "quantized checkpoints or --quantization (for int8, see --additional-config)": (
            model.quantization or model.quantization_config
        ),
        f"--max-logprobs {model.max_logprobs} (the most is {MAX_LOGPROBS})": (
            not 0 <= model.max_logprobs <= MAX_LOGPROBS
        ),
        "--attention-backend or --attention-config": _own_keys(config.attention_config),
        f"--config-format {model.config_format}": model.config_format not in ("auto", "hf"),
        f"--load-format {config.load_config.load_format}": (
            config.load_config.load_format not in ("auto", "hf", "safetensors")
        ),
        "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "updating weights": config.weight_transfer_config,
        f"--kv-cache-dtype {cache.cache_dtype} (the cache has --dtype, here {dtype})": (
            cache.cache_dtype not in ("auto", dtype)
        ),
        "transferring or offloading the KV cache": (
            config.kv_transfer_config or config.ec_transfer_config or cache.kv_offloading_size
        ),
        "--device-ids (give device_id in --additional-config)": parallel.assigned_physical_gpu_ids,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism (start several servers)": parallel.data_parallel_size > 1,
        "context parallelism": (
            parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1
        ),
        "more than one node": parallel.nnodes > 1,
        f"--distributed-executor-backend {parallel.distributed_executor_backend}": (
            parallel.distributed_executor_backend not in ("uni", "mp")
        ),
        "--scheduler-cls": config.scheduler_config.scheduler_cls,
        "--profiler-config (set HPU_PROFILE_LOG)": config.profiler_config.profiler,
    }
    return [feature for feature, used in in_use.items() if used]


def _changed_flags(config: VllmConfig, keys_by_part: dict[str, str]) -> list[str]:
    return [
        f"--{key.replace('_', '-')}" + (f" {value}" if isinstance(value, str) else "")
        for part, keys in keys_by_part.items()
        for key, value in _changed(getattr(config, part), keys.split()).items()
    ]


def _own_keys(part: Any) -> list[str]:
    """The keys in which `part` differs from one that was made without arguments."""
    plain, keys = type(part)(), [field.name for field in dataclasses.fields(part) if field.init]
    return [key for key in keys if getattr(part, key) != getattr(plain, key)]


def _changed(part: Any, keys: list[str]) -> dict[str, Any]:
    """The settings among `keys` that `part` does not have at their declared defaults."""
    fields = {field.name: field for field in dataclasses.fields(part)}
    return {key: getattr(part, key) for key in keys if getattr(part, key) != _default(fields[key])}


def _default(field: dataclasses.Field[Any]) -> Any:
    declared: Any = field.default if isinstance(field.default, FieldInfo) else field
    return declared.default_factory() if callable(declared.default_factory) else declared.default
