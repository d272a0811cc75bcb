"""The settings and files that all ranks must share, or they would hang or sum wrongly."""

from __future__ import annotations

import hashlib
from pathlib import Path

import hpu_runner
from hpu_runner import environment
from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import Buckets
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.greeting import Terms

_SETTINGS = (
    *("backend", "dtype", "quantization", "kv_cache_dtype", "max_loras", "max_lora_rank"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size"),
    *("tensor_parallel_size", "data_parallel_size", "enable_expert_parallel", "nnodes"),
    *("speculative_method", "num_speculative_tokens"),
)


def terms_of(
    config: RunnerConfig,
    model: Checkpoint,
    draft: Checkpoint | None,
    backend: Backend,
    buckets: Buckets,
) -> Terms:
    """Files count by their content, since each machine may keep them elsewhere."""
    terms = {key: getattr(config, key) for key in _SETTINGS} | {
        "hpu-runner": hpu_runner.__version__,
        "model": model.digest(),
        "speculative_model": draft and draft.digest(),
        "calibration": config.calibration and _file_digest(config.calibration),
        "bucket plan": _digest(repr(list(buckets.warmup_shapes())).encode()),
        environment.WARMUP.name: (environment.WARMUP.read() or "").strip() != "0",
        # Each rank samples for itself, and instruction sets round differently.
        environment.CPU_ISA.name: getattr(backend, "path", None),
    }
    return {name: str(value) for name, value in terms.items()}


def _file_digest(path: str) -> str:
    try:
        return _digest(Path(path).read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
