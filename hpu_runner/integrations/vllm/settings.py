"""vLLM's settings, of the engine and of a request, as the runner's."""

from __future__ import annotations

from collections.abc import Sequence

from vllm import SamplingParams as VllmSamplingParams
from vllm.config import VllmConfig

from hpu_runner import ConfigError, RequestError, RunnerConfig, SamplingParams
from hpu_runner.integrations import chosen_backend

# The runner's settings that vLLM has no flag for. They come by --additional-config.
_ADDITIONAL = ("quantization", "threads", "device_id", "bucket_plan", "strict_shapes")


def runner_config(config: VllmConfig) -> RunnerConfig:
    """The limits and the rest that vLLM has settled on, as a `RunnerConfig`."""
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
    """A request's options, less `n`, `max_tokens` and the stops, which vLLM itself applies."""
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


def leaves_no_token(params: VllmSamplingParams, output: Sequence[int], vocab_size: int) -> bool:
    """Whether a request's own options ban every token that could follow `output`."""
    banned = set(params.all_stop_token_ids) if len(output) < params.min_tokens else set()
    for *start, last in params.bad_words_token_ids or ():
        if not start or list(output[-len(start) :]) == start:
            banned.add(last)
    return banned.issuperset(params.allowed_token_ids or range(vocab_size))
