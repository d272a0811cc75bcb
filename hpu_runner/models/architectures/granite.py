"""Granite: Llama with multipliers on the embedding, the scores, each half's result and the logits.

The multiplier m on each half's result costs no op and rounds no weight. The residual stream is
kept divided by m, and only norms read it: the norm of x / m with eps / m / m is that of x with eps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hpu_runner.models.architectures.llama import Llama, LlamaConfig
from hpu_runner.models.model_config import Multiplier
from hpu_runner.ops.contract import Backend, RowOp
from hpu_runner.ops.specs import NormSpec


class GraniteConfig(LlamaConfig):
    """The keys of config.json for Granite 3."""

    embedding_multiplier: Multiplier = 1.0
    attention_multiplier: Multiplier = 1.0
    residual_multiplier: Multiplier = 1.0
    logits_scaling: Multiplier = 1.0  # a divisor


class Granite(Llama[GraniteConfig]):
    """Granite 3, the dense one. It has the tensors of Llama."""

    names = ("GraniteForCausalLM",)
    config_type = GraniteConfig

    @property
    def score_scale(self) -> float:
        return self.config.attention_multiplier

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        norm = super().norm(name, size)
        return replace(norm, eps=norm.eps / self.config.residual_multiplier**2)

    def after_embedding(self, backend: Backend) -> Sequence[RowOp]:
        return [backend.scale(self.config.embedding_multiplier / self.config.residual_multiplier)]

    def after_head(self, backend: Backend) -> Sequence[RowOp]:
        return [backend.scale(1 / self.config.logits_scaling)]
