"""FastDeploy's `FDConfig` as a `RunnerConfig`, or the reason why it cannot be one."""

from __future__ import annotations

import os
from operator import attrgetter
from pathlib import Path
from typing import Any

from hpu_runner import ConfigError, RunnerConfig
from hpu_runner.integrations import BACKEND_VARIABLE, chosen_backend
from hpu_runner.ops.registry import ON_A_CARD

MEASUREMENTS = Path("model_measurement.txt")  # where FastDeploy's own runner leaves them
_WEIGHTS = {"tensor_wise_fp8": "fp8", "wint8": "int8", "wint4": "int4"}
_CACHES = {"float8_e4m3": "fp8", "float8_e4m3fn": "fp8", "int8": "int8"}

# What is refused if it is set. A version that lacks one of these does not ask for it.
REFUSED = {
    "model_config.enable_mm": "models that read images or video",
    "model_config.enable_entropy": "--enable-entropy",
    "model_config.lm_head_fp32": "--lm_head-fp32",
    "early_stop_config.enable_early_stop": "--enable-early-stop",
    "plas_attention_config.plas_encoder_top_k_left": "PLAS attention for prompts",
    "plas_attention_config.plas_decoder_top_k_left": "PLAS attention for decoding",
    "cache_config.swap_space": "--swap-space",
    "cache_config.kvcache_storage_backend": "--kvcache-storage-backend",
    "load_config.dynamic_load_weight": "--dynamic-load-weight",
    "eplb_config.enable_eplb": "--enable-eplb",
    "routing_replay_config.enable_routing_replay": "routing replay",
}


def runner_config(fd_config: Any) -> RunnerConfig:
    _refuse_unsupported(fd_config)
    model, cache = fd_config.model_config, fd_config.cache_config
    scheduler, parallel = fd_config.scheduler_config, fd_config.parallel_config
    speculative = fd_config.speculative_config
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
        speculative_method="ngram" if speculative.method else None,
        num_speculative_tokens=speculative.num_speculative_tokens if speculative.method else None,
        **_quantization(model, backend),
    )


def _quantization(model_config: Any, backend: str) -> dict[str, Any]:
    """--quantization is a name or JSON. A checkpoint's weights need no setting."""
    asked = model_config.quantization or {}
    asked = {"quantization": asked} if isinstance(asked, str) else dict(asked)
    names = {asked.pop("quantization", None)}
    if names == {"mix_quant"}:
        names = {asked.pop("dense_quant_type", None), asked.pop("moe_quant_type", None)}
    name, *others = names
    cache, calibration = asked.pop("kv_cache_quant_type", None), asked.pop("calibration", None)
    if asked or others or name not in (None, *_WEIGHTS) or cache not in (None, *_CACHES):
        raise ConfigError(
            f"hpu-runner does not support --quantization {model_config.quantization}. It takes "
            f"one of {', '.join(_WEIGHTS)} for all layers, a kv_cache_quant_type of "
            f"{', '.join(_CACHES)}, and a calibration"
        )
    weights, cache = _WEIGHTS.get(name or ""), _CACHES.get(cache or "")
    if "fp8" in (weights, cache) and not calibration and MEASUREMENTS.exists():
        calibration = MEASUREMENTS
    stored = (model_config.quantization_config or {}).get("kv_cache_quant_type")
    if not cache and _CACHES.get(stored or "") == "fp8" and backend in ON_A_CARD:
        cache = "fp8"
    return {"quantization": weights, "kv_cache_dtype": cache, "calibration": calibration}


def _first_card(device_ids: str) -> int:
    cards = [int(card) for card in device_ids.split(",")]
    if cards != list(range(cards[0], cards[0] + len(cards))):
        raise ConfigError(f"HPU_VISIBLE_DEVICES must name consecutive cards, got {device_ids}")
    return cards[0]


def _refuse_unsupported(fd_config: Any) -> None:
    def setting(path: str) -> Any:
        try:
            return attrgetter(path)(fd_config)
        except AttributeError:
            return None

    method = fd_config.speculative_config.method
    processors = setting("structured_outputs_config.logits_processors") or ()
    asked = {feature: setting(path) for path, feature in REFUSED.items()} | {
        "FD_ENABLE_INTERNAL_ADAPTER": os.environ.get("FD_ENABLE_INTERNAL_ADAPTER") == "1",
        "FD_HPU_MEASUREMENT_MODE (measure with hpu-runner calibrate)": (
            os.environ.get("FD_HPU_MEASUREMENT_MODE") == "1"
        ),
        "pooling models": fd_config.model_config.runner_type != "generate",
        "--logprobs-mode": setting("model_config.logprobs_mode") not in (None, "raw_logprobs"),
        f"speculative decoding by {method}": method not in (None, "ngram", "ngram_match"),
        "--logits-processors other than LogitBiasLogitsProcessor": any(
            name.rpartition(":")[2] != "LogitBiasLogitsProcessor" for name in processors
        ),
        "--splitwise-role": fd_config.scheduler_config.splitwise_role != "mixed",
        "several machines (--ips)": fd_config.nnode > 1,
    }
    if refused := [feature for feature, wanted in asked.items() if wanted]:
        raise ConfigError(f"hpu-runner does not support {', or '.join(refused)}")
