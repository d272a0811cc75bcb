"""vLLM's settings, of the engine and of a request, as the runner's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vllm import SamplingParams as VllmSamplingParams
from vllm.config import SpeculativeConfig, VllmConfig

from hpu_runner import ConfigError, RequestError, RunnerConfig, SamplingParams
from hpu_runner.integrations import chosen_backend
from hpu_runner.integrations.vllm import versions

# The runner's settings that vLLM has no flag for. They come by --additional-config.
_ADDITIONAL = (
    "quantization",
    "calibration",
    "dtype",
    "threads",
    "device_id",
    "bucket_plan",
    "strict_shapes",
)
_DRAFTERS = {"ngram": "ngram", "ngram_gpu": "ngram", "draft_model": "draft_model"}
_CACHE_DTYPES = {"fp8": "fp8", "fp8_e4m3": "fp8", "fp8_inc": "fp8", "int8_per_token_head": "int8"}


def take_quantization(config: VllmConfig) -> None:
    """Move --quantization to the runner's settings, so that vLLM never looks for its kernels."""
    model = config.model_config
    asked, model.quantization = model.quantization, None
    stored = (model.model_arch_config.quantization_config or {}).get("quant_method")
    if asked in (None, stored):  # a quantized checkpoint needs no setting
        return
    if asked != "fp8" or stored:
        raise ConfigError(
            f"hpu-runner does not support --quantization {asked} for this checkpoint. One that is "
            "quantized needs no flag. For another, give --quantization fp8, or int8 or int4 as in "
            """--additional-config '{"quantization": "int8"}'"""
        )
    config.additional_config = {"quantization": "fp8", **config.additional_config}


def runner_config(config: VllmConfig) -> RunnerConfig:
    """The limits and the rest that vLLM has settled on, as a `RunnerConfig`."""
    if unknown := sorted(set(config.additional_config) - set(_ADDITIONAL)):
        raise ConfigError(f"--additional-config takes {', '.join(_ADDITIONAL)}; got {unknown}")
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    lora, dtype = config.lora_config, str(model.dtype).removeprefix("torch.")
    cache_dtypes = {"auto": "auto", dtype: "auto", **_CACHE_DTYPES}
    if cache.cache_dtype not in cache_dtypes:
        raise ConfigError(
            f"hpu-runner does not support --kv-cache-dtype {cache.cache_dtype}; with --dtype "
            f"{dtype} it takes {', '.join(cache_dtypes)}"
        )
    return RunnerConfig(
        model=model.model,
        backend=chosen_backend(),
        kv_cache_dtype=cache_dtypes[cache.cache_dtype],
        max_model_len=model.max_model_len,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        max_num_batched_tokens=config.scheduler_config.max_num_batched_tokens,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        tensor_parallel_size=parallel.tensor_parallel_size,
        nnodes=parallel.nnodes,
        enable_expert_parallel=parallel.enable_expert_parallel,
        max_loras=lora and lora.max_loras,
        max_lora_rank=lora and lora.max_lora_rank,
        **_speculation(config.speculative_config),
        **{"dtype": dtype, **config.additional_config},
    )


def _speculation(drafts: SpeculativeConfig | None) -> dict[str, Any]:
    if drafts is None:
        return {}
    if drafts.method not in _DRAFTERS:
        raise ConfigError(
            f"hpu-runner does not support speculation by {drafts.method}; "
            f"it takes {', '.join(_DRAFTERS)}"
        )
    return {
        "speculative_method": _DRAFTERS[drafts.method],
        "speculative_model": drafts.model if drafts.method == "draft_model" else None,
        "num_speculative_tokens": drafts.num_speculative_tokens,
    }


def sampling_params(params: VllmSamplingParams) -> SamplingParams:
    """A request's options, less those that vLLM applies: `n`, stops and grammars."""
    in_use = {
        **{name: getattr(params, name) is not None for name in versions.REFUSED_OPTIONS},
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
        max_tokens=max(params.max_tokens or 1, params.min_tokens),  # bounds drafts; vLLM ends it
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
        logprob_token_ids=params.logprob_token_ids or None,
    )


def leaves_no_token(params: VllmSamplingParams, output: Sequence[int], vocab_size: int) -> bool:
    """Whether a request's own options ban every token that could follow `output`."""
    banned = set(params.all_stop_token_ids) if len(output) < params.min_tokens else set()
    for *start, last in params.bad_words_token_ids or ():
        if not start or list(output[-len(start) :]) == start:
            banned.add(last)
    return banned.issuperset(params.allowed_token_ids or range(vocab_size))
