"""vLLM's pooling tasks, behind /v1/embeddings, /classify, /score and /rerank."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from vllm import PoolingParams as VllmPoolingParams
from vllm.config import VllmConfig

from hpu_runner import ConfigError, Request
from hpu_runner.forward_meta.meta import Floats
from hpu_runner.integrations.vllm import versions
from hpu_runner.model_runner.features.pooling import unit_length
from hpu_runner.model_runner.sampling_params import PoolingParams
from hpu_runner.models.info import ModelInfo

_POOLING_TYPES = {"first": "CLS", "last": "LAST", "mean": "MEAN"}
_RAW = PoolingParams(normalize=False)  # a request may cut the vector first, or want it as it is


def task_of(config: VllmConfig, info: ModelInfo) -> str:
    """The model's one task. Refuses what vLLM takes it for, if the runner would do another."""
    model = config.model_config
    if model.runner_type == "generate":
        info.require("generate", model.model)
        return "generate"
    task = "classify" if info.job in ("rerank", "classify") else "embed"
    info.require(info.job if task == "classify" else task, model.model)
    if model.convert_type not in ("none", task):
        raise ConfigError(f"{model.model} can {task}, and hpu-runner cannot convert it otherwise")
    assert info.pooling
    own, asked = _POOLING_TYPES[info.pooling.mode], model.pooler_config.seq_pooling_type
    if asked != own:
        raise ConfigError(
            f"hpu-runner pools {model.model} by {own}, and vLLM asks for {asked}: give "
            f"""--pooler-config '{{"pooling_type": "{own}"}}'"""
        )
    if (info.is_encoder or own == "MEAN") and config.cache_config.enable_prefix_caching:
        raise ConfigError(f"{model.model} cannot reuse a prefix: give --no-enable-prefix-caching")
    scheduler = config.scheduler_config
    if info.is_encoder and scheduler.enable_chunked_prefill:
        raise ConfigError(f"{model.model} reads a text whole: give --no-enable-chunked-prefill")
    return task


def as_pooling(request: Request, params: VllmPoolingParams, info: ModelInfo) -> Request:
    """`request`, asking for its pooled vector."""
    types, length = None, len(request.prompt_token_ids)
    compressed = (params.extra_kwargs or {}).get("compressed_token_type_ids")
    if compressed is not None and info.num_token_types > 1:
        second = versions.second_text(compressed, length)
        types = [int(position in second) for position in range(length)]
    return replace(request, sampling_params=_RAW, token_type_ids=types)


class PoolerHead:
    """What vLLM's own poolers do last: cut and normalize a vector, or activate logits."""

    def __init__(self, config: VllmConfig) -> None:
        self._hf_config = config.model_config.hf_config

    def __call__(self, pooled: Floats, params: VllmPoolingParams) -> torch.Tensor:
        if params.task == "embed":
            vector = pooled[: params.dimensions]
            return torch.from_numpy(unit_length(vector) if params.use_activation else vector)
        logits = torch.from_numpy(pooled)
        return self._activation(logits) if params.use_activation else logits

    @cached_property
    def _activation(self) -> Any:
        from vllm.model_executor.layers.pooler.activations import get_act_fn

        return get_act_fn(self._hf_config)
