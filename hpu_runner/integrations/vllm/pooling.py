"""vLLM's pooling tasks, behind /v1/embeddings, /classify, /score and /rerank."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from vllm import PoolingParams as VllmPoolingParams
from vllm.config import ModelConfig, VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from hpu_runner import ConfigError, Request
from hpu_runner.forward_meta.meta import Floats
from hpu_runner.integrations.vllm import versions
from hpu_runner.model_runner.features.pooling import unit_length
from hpu_runner.model_runner.sampling_params import PoolingParams
from hpu_runner.models.info import ModelInfo

_POOLING_TYPES = {"first": "CLS", "last": "LAST", "mean": "MEAN"}


class Pooler:
    """A pooling model's one task, and what vLLM's own poolers do around the model."""

    def __init__(self, config: VllmConfig, info: ModelInfo) -> None:
        self._model, self._info = config.model_config, info
        answers = _answer_tokens(self._model)
        # A request may cut the vector before it is normalized, or want it as it is.
        self.params = PoolingParams(answer_tokens=answers, normalize=False)
        self.task = "classify" if answers or info.labels else "embed"
        if not answers:
            _check_pooling(config, info, self.task)
        elif not info.is_language_model:
            raise ConfigError("classifier_from_token needs a causal language model")

    def ask(self, request: Request, params: VllmPoolingParams) -> Request:
        """`request`, asking for its pooled vector."""
        types, length = None, len(request.prompt_token_ids)
        compressed = (params.extra_kwargs or {}).get("compressed_token_type_ids")
        if compressed is not None and self._info.num_token_types > 1:
            second = versions.second_text(compressed, length)
            types = [int(position in second) for position in range(length)]
        return replace(request, sampling_params=self.params, token_type_ids=types)

    def finish(self, pooled: Floats, params: VllmPoolingParams) -> torch.Tensor:
        """Cut and normalize a vector, or activate logits."""
        if self.task == "embed":
            vector = pooled[: params.dimensions]
            return torch.from_numpy(unit_length(vector) if params.use_activation else vector)
        logits = torch.from_numpy(pooled[1:] - pooled[:1] if self.params.answer_tokens else pooled)
        return self._activation(logits) if params.use_activation else logits

    @cached_property
    def _activation(self) -> Any:
        from vllm.model_executor.layers.pooler.activations import get_act_fn

        return get_act_fn(self._model.hf_config, static_num_labels=False)


def _answer_tokens(model: ModelConfig) -> tuple[int, ...]:
    """For a language model that reranks by its answer, the tokens for no and for yes."""
    words = getattr(model.hf_config, "classifier_from_token", None)
    if not words:
        return ()
    vocabulary = cached_tokenizer_from_config(model).get_vocab()
    if len(words) != 2 or not vocabulary.keys() >= set(words):
        raise ConfigError(f"classifier_from_token must be two of the model's tokens, not {words}")
    return tuple(vocabulary[word] for word in words)


def _check_pooling(config: VllmConfig, info: ModelInfo, task: str) -> None:
    """Refuse what vLLM takes the model for, if the runner would give another result."""
    model = config.model_config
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
    if info.is_encoder and config.scheduler_config.enable_chunked_prefill:
        raise ConfigError(f"{model.model} reads a text whole: give --no-enable-chunked-prefill")
