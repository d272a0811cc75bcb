"""Fill in the settings that depend on the model and on memory, and refuse what cannot fit."""

from __future__ import annotations

import logging
import math
from collections import Counter

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.model_runner.adapters import with_lora_limits
from hpu_runner.model_runner.retention import Retention
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.fp8_plan import plan_fp8
from hpu_runner.models.info import ModelInfo
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.formats import count_bytes
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.lora import LoraLimits
from hpu_runner.ops.registry import default_block_size, default_dtype, resolve_backend

_log = logging.getLogger("hpu_runner")

_DEFAULT_MAX_MODEL_LEN = 8192
_DEFAULT_SOURCE_BUDGET = 2048
_DEFAULT_DRAFTS: dict[str | None, int] = {"ngram": 15, "draft_model": 7}
_SPARSITY = 8  # a token reads about one part in this many of a mixture of experts
_CACHE_SHARE = 0.9  # of the memory left after the weights
_MAX_CACHE_SLOTS = 2**31 - 1  # slots are numbered in int32


class NoRoomError(ConfigError):
    """The weights or the cache do not fit. The runner adds the remedies to its message."""


def resolve_config(config: RunnerConfig, info: ModelInfo) -> RunnerConfig:
    """`config` with everything but `num_blocks` decided."""
    backend, config = resolve_backend(config.backend), with_lora_limits(config)
    max_model_len = config.max_model_len or min(info.max_positions, _DEFAULT_MAX_MODEL_LEN)
    if max_model_len > info.position_limit:
        raise ConfigError(
            f"max_model_len is {max_model_len}, but {config.model} has only "
            f"{info.position_limit} positions"
        )
    if config.enable_expert_parallel and not info.num_experts:
        raise ConfigError(f"enable_expert_parallel is on, but {info.architecture} has no experts")
    budget = config.max_num_batched_tokens
    if info.has_source and "max_num_batched_tokens" not in config.model_fields_set:
        # Prompts cannot be split. Whoever reads past a model's own cut means to send such texts.
        most = max_model_len if max_model_len > info.max_positions else _DEFAULT_SOURCE_BUDGET
        budget = max(budget, min(max_model_len, most))
    method = "draft_model" if config.speculative_model else config.speculative_method
    if method and not info.is_language_model:
        raise ConfigError(f"speculation needs a causal language model, not {info.architecture}")
    return config.replace(
        speculative_method=method,
        num_speculative_tokens=config.num_speculative_tokens or _DEFAULT_DRAFTS.get(method),
        backend=backend,
        dtype=default_dtype(backend, info.stored_dtype) if config.dtype == "auto" else config.dtype,
        block_size=config.block_size or default_block_size(backend),
        max_model_len=max_model_len,
        max_num_batched_tokens=budget,
        enable_prefix_caching=config.enable_prefix_caching and not info.has_source,
    )


def limits_of(resolved: RunnerConfig) -> Limits:
    assert resolved.max_model_len and resolved.block_size
    return Limits(
        max_model_len=resolved.max_model_len,
        max_num_seqs=resolved.max_num_seqs,
        max_num_batched_tokens=resolved.max_num_batched_tokens,
        block_size=resolved.block_size,
    )


def backend_options(resolved: RunnerConfig, rank: int) -> BackendOptions:
    assert resolved.dtype != "auto"
    seats, lora_rank = resolved.max_loras, resolved.max_lora_rank
    local_ranks = resolved.tensor_parallel_size * resolved.data_parallel_size // resolved.nnodes
    return BackendOptions(
        limits=limits_of(resolved),
        dtype=resolved.dtype,
        quantization=resolved.quantization,
        threads=resolved.threads,
        local_ranks=local_ranks,
        device_id=resolved.device_id + rank % local_ranks,
        kv_cache_dtype=resolved.kv_cache_dtype,
        calibration=resolved.calibration,
        lora=LoraLimits(seats, lora_rank) if seats and lora_rank else None,
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def weight_bytes(checkpoint: Checkpoint, ranks: Ranks, backend: Backend) -> int:
    """What this rank's weights take, as the back end keeps them, with full seats for adapters."""
    narrow = plan_fp8(checkpoint, ranks, backend).kept.total()
    floats = checkpoint.weight_count(ranks) - narrow
    for spec, count in checkpoint.quantized(ranks):
        if (kept := backend.narrow_bytes(spec)) is not None:
            floats -= count * math.prod(spec.shape)
            narrow += count * kept
    options, head = backend.options, checkpoint.head_count(ranks)
    body = count_bytes(floats - head, options.weight_dtype) + narrow
    return body + count_bytes(head, options.head_dtype) + seat_bytes(checkpoint, ranks, options)


def seat_bytes(checkpoint: Checkpoint, ranks: Ranks, options: BackendOptions) -> int:
    """What `max_loras` adapters of `max_lora_rank` take, on every projection."""
    if options.lora is None:
        return 0
    return count_bytes(options.lora.count_values(checkpoint.lora_targets(ranks)), options.dtype)


def step_bytes(checkpoint: Checkpoint, ranks: Ranks, backend: Backend) -> int:
    """A decode step's time, as the bytes that the back end could read in it."""
    layout, experts = checkpoint.cache_layout(ranks), checkpoint.info.num_experts
    layers = len(layout.places) or layout.num_pages
    own = weight_bytes(checkpoint, ranks, backend) - seat_bytes(checkpoint, ranks, backend.options)
    read = own // _SPARSITY if experts else own
    return max(read, layers * backend.least_layer_bytes)


def warn_of_widening(checkpoint: Checkpoint, ranks: Ranks, backend: Backend) -> None:
    plan, widened = plan_fp8(checkpoint, ranks, backend), Counter[str]()
    for spec, count in checkpoint.quantized(ranks):
        if backend.narrow_bytes(spec) is None:
            widened[spec.format] += count * math.prod(spec.shape)
    if ranks.world.rank:
        return
    if widened := widened - plan.kept:
        _log.warning(
            "this back end converts %sthe checkpoint's %s weights to %s, so the model takes %s%s%s",
            "some of " * bool(plan.ops),
            " and ".join(sorted(widened)),
            backend.options.weight_dtype,
            _size(weight_bytes(checkpoint, ranks, backend)),
            " a rank" if ranks.world.size > 1 else "",
            ". With --calibration, more would stay FP8" * plan.lacks_scales,
        )
    if plan.left_out:
        parts = " and ".join(sorted(plan.left_out))
        _log.warning("the vendor's FP8 ops cannot run this model's %s, which stays bfloat16", parts)
    if plan.spared:
        layers = ", ".join(map(str, plan.spared))
        _log.warning("these layers' MLPs have outliers, and stay bfloat16: %s", layers)
    if backend.options.calibration and not (plan.ops or plan.cache):
        _log.warning("calibration is not used without quantization fp8 or kv_cache_dtype fp8")


def check_weights_fit(checkpoint: Checkpoint, ranks: Ranks, backend: Backend) -> None:
    needed, free = weight_bytes(checkpoint, ranks, backend), backend.free_memory()
    if needed > free:
        raise NoRoomError(f"the weights need {_size(needed)}, and {_size(max(free, 0))} is free")


def cache_budget(free: int) -> int:
    return max(int(free * _CACHE_SHARE), 0)


def most_blocks(limits: Limits, block_bytes: int, free: int) -> int:
    """How many blocks the cache's share of `free` holds, beside the pad block."""
    return max(min(cache_budget(free) // block_bytes - 1, _addressable(limits)), 0)


def count_blocks(
    wanted: int | None, limits: Limits, retention: Retention, block_bytes: int, free: int
) -> int:
    """`wanted` if it fits. Without it, all that the limits can use, or as many as fit."""
    each = retention.blocks_for(limits.max_model_len, limits.max_num_batched_tokens)
    usable = limits.max_num_seqs * each
    count = wanted or max(min(usable, most_blocks(limits, block_bytes, free)), 1)
    needed = (count + 1) * block_bytes  # with the pad block
    if needed > free and wanted is None:
        raise NoRoomError("the weights and a step of these limits leave no room for a KV cache")
    if needed > free:
        raise NoRoomError(
            f"{count} KV blocks of {limits.block_size} tokens need {_size(needed)}, and "
            f"{_size(max(free, 0))} is free"
        )
    if count > _addressable(limits):
        raise ConfigError(f"num_blocks is {count}, and must be at most {_addressable(limits)}")
    return count


def _addressable(limits: Limits) -> int:
    return _MAX_CACHE_SLOTS // limits.block_size - 1
