"""FastDeploy's `FDConfig` as a `RunnerConfig`, or the reason why it cannot be one."""

from __future__ import annotations

from typing import Any

from hpu_runner import ConfigError, RunnerConfig
from hpu_runner.integrations import BACKEND_VARIABLE, chosen_backend


def runner_config(fd_config: Any) -> RunnerConfig:
    _refuse_unsupported(fd_config)
    model, cache = fd_config.model_config, fd_config.cache_config
    scheduler, parallel = fd_config.scheduler_config, fd_config.parallel_config
    if model.max_model_len % cache.block_size:
        # Its scheduler never admits a prompt that ends in the partial block, nor any behind it.
        raise ConfigError(
            f"--max-model-len ({model.max_model_len}) must be a multiple of --block-size "
            f"({cache.block_size})"
        )
    backend: Any = chosen_backend()
    if backend == "auto":  # the patches and the launcher must know before Paddle has looked
        raise ConfigError(f"under FastDeploy, {BACKEND_VARIABLE} must name a back end, not auto")
    # The dtype stays the checkpoint's. FastDeploy has no flag for it, and assumes bfloat16.
    return RunnerConfig(
        model=model.model,
        backend=backend,
        max_model_len=model.max_model_len,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        block_size=cache.block_size,
        enable_prefix_caching=cache.enable_prefix_caching,
        tensor_parallel_size=parallel.tensor_parallel_size,
        data_parallel_size=parallel.data_parallel_size,
        enable_expert_parallel=parallel.use_ep,
        device_id=_first_card(parallel.device_ids) if backend == "hpu" else 0,
    )


def _first_card(device_ids: str) -> int:
    cards = [int(card) for card in device_ids.split(",")]
    if cards != list(range(cards[0], cards[0] + len(cards))):
        raise ConfigError(f"HPU_VISIBLE_DEVICES must name consecutive cards, got {device_ids}")
    return cards[0]


def _refuse_unsupported(fd_config: Any) -> None:
    from fastdeploy import envs

    model, cache, outputs = (
        fd_config.model_config,
        fd_config.cache_config,
        fd_config.structured_outputs_config,
    )
    processors = outputs.logits_processors or ()
    asked = {
        "the old scheduler (ENABLE_V1_KVCACHE_SCHEDULER=0)": not envs.ENABLE_V1_KVCACHE_SCHEDULER,
        "FD_ENABLE_INTERNAL_ADAPTER": envs.FD_ENABLE_INTERNAL_ADAPTER,
        "models that read images or video": model.enable_mm,
        "pooling models": model.runner_type != "generate",
        "--quantization": model.quantization or fd_config.quant_config,
        "--enable-logprob": model.enable_logprob,
        "--enable-entropy": model.enable_entropy,
        "--lm_head-fp32": model.lm_head_fp32,
        "speculative decoding": fd_config.speculative_config.method,
        "structured output (--guided-decoding-backend)": outputs.guided_decoding_backend != "off",
        "--logits-processors other than LogitBiasLogitsProcessor": any(
            name.rpartition(":")[2] != "LogitBiasLogitsProcessor" for name in processors
        ),
        "--enable-early-stop": fd_config.early_stop_config.enable_early_stop,
        "--plas-attention-config": fd_config.plas_attention_config.plas_encoder_top_k_left
        or fd_config.plas_attention_config.plas_decoder_top_k_left,
        "--swap-space": cache.swap_space,
        "--kvcache-storage-backend": cache.kvcache_storage_backend,
        "--splitwise-role": fd_config.scheduler_config.splitwise_role != "mixed",
        "--dynamic-load-weight": fd_config.load_config.dynamic_load_weight,
        "--enable-eplb": fd_config.eplb_config.enable_eplb,
        "routing replay": fd_config.routing_replay_config.enable_routing_replay,
        "several machines (--ips)": fd_config.nnode > 1,
        # FastDeploy's Gaudi path never imports the op that reads another data rank's queue.
        "--data-parallel-size without FD_USE_GET_SAVE_OUTPUT_V1=1": (
            fd_config.parallel_config.data_parallel_size > 1 and not envs.FD_USE_GET_SAVE_OUTPUT_V1
        ),
    }
    if refused := [feature for feature, wanted in asked.items() if wanted]:
        raise ConfigError(f"hpu-runner does not support {', or '.join(refused)}")
