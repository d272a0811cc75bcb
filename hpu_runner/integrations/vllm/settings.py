"""vLLM's settings as the runner's. What the runner would have to ignore is refused."""

from __future__ import annotations

from vllm import SamplingParams as VllmSamplingParams
from vllm.config import VllmConfig

from hpu_runner import ConfigError, RequestError, RunnerConfig, SamplingParams
from hpu_runner.integrations import chosen_backend

# The runner's settings that vLLM has no flag for. They come by --additional-config.
_ADDITIONAL = ("quantization", "threads", "device_id", "bucket_plan", "strict_shapes")


def _unsupported(config: VllmConfig) -> list[str]:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    offload = config.offload_config
    in_use = {
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "watermarking": config.watermark_config,
        "models that take images, audio or video": model.is_multimodal_model,
        "pooling models (use hpu-runner embed or rerank)": model.runner_type != "generate",
        "encoder-decoder models (use hpu-runner generate)": model.is_encoder_decoder,
        "quantized checkpoints or --quantization (for int8, see --additional-config)": (
            model.quantization or model.quantization_config
        ),
        f"--logprobs-mode {model.logprobs_mode}": model.logprobs_mode != "raw_logprobs",
        "--logits-processors": model.logits_processors,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-return-routed-experts": model.enable_return_routed_experts,
        "--enable-trace-replay": model.enable_trace_replay,
        "--return-sampling-mask": model.return_sampling_mask,
        "--disable-sliding-window": model.disable_sliding_window,
        "--hf-overrides or --hf-config-path": model.hf_overrides or model.hf_config_path,
        f"--load-format {config.load_config.load_format}": (
            config.load_config.load_format not in ("auto", "safetensors")
        ),
        "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "updating weights": config.weight_transfer_config,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype != "auto",
        "transferring or offloading the KV cache": (
            config.kv_transfer_config or config.ec_transfer_config or cache.kv_offloading_size
        ),
        "--prefix-match-unit": cache.prefix_match_unit,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism (start several servers)": parallel.data_parallel_size > 1,
        "context parallelism": (
            parallel.prefill_context_parallel_size * parallel.decode_context_parallel_size > 1
        ),
        "--enable-eplb": parallel.enable_eplb,
        "more than one node": parallel.nnodes > 1,
        f"--distributed-executor-backend {parallel.distributed_executor_backend}": (
            parallel.distributed_executor_backend not in ("uni", "mp")
        ),
        "--profiler-config (set HPU_PROFILE_LOG)": config.profiler_config.profiler,
    }
    return [feature for feature, used in in_use.items() if used]


def runner_config(config: VllmConfig) -> RunnerConfig:
    if unsupported := _unsupported(config):
        raise ConfigError(f"hpu-runner does not support {'; '.join(unsupported)}")
    if unknown := sorted(set(config.additional_config) - set(_ADDITIONAL)):
        raise ConfigError(f"--additional-config takes {', '.join(_ADDITIONAL)}; got {unknown}")
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    return RunnerConfig(
        model=model.model,
        backend=chosen_backend(),
        dtype=str(model.dtype).removeprefix("torch."),
        max_model_len=model.max_model_len,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        tensor_parallel_size=parallel.tensor_parallel_size,
        enable_expert_parallel=parallel.enable_expert_parallel,
        **config.additional_config,
    )


def sampling_params(params: VllmSamplingParams) -> SamplingParams:
    """vLLM itself applies `n`, `max_tokens` and the stops."""
    in_use = {
        "structured output": params.structured_outputs is not None,
        "logprob_token_ids": params.logprob_token_ids,
        "thinking_token_budget": params.thinking_token_budget is not None,
        "vllm_xargs, extra_args or kv_transfer_params": params.extra_args,
        "prompt_logprobs of a cached prefix": (
            params.prompt_logprobs is not None and not params.skip_reading_prefix_cache
        ),
    }
    if unsupported := [feature for feature, used in in_use.items() if used]:
        raise RequestError(f"hpu-runner does not support {'; '.join(unsupported)}")
    return SamplingParams(
        min_tokens=params.min_tokens,
        max_tokens=max(params.min_tokens, 1),
        stop_token_ids=tuple(params.all_stop_token_ids) if params.min_tokens else (),  # held back
        temperature=params.temperature,
        top_p=params.top_p,
        top_k=params.top_k,
        min_p=params.min_p,
        seed=params.seed,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        bad_words_token_ids=params.bad_words_token_ids,
        logit_bias=params.logit_bias,
        allowed_token_ids=params.allowed_token_ids,
        logprobs=params.logprobs,
        prompt_logprobs=params.prompt_logprobs,
    )
