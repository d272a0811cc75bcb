"""Gemma 2: a norm on both sides of each half, soft caps, and a window in every other layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np
from pydantic import Field

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.architectures.llama import Biases, Llama, LlamaConfig
from hpu_runner.models.blocks import Block, BlockSpec, Hidden, feed_forward, sum_over
from hpu_runner.models.model_config import (
    ActivationName,
    ModelConfig,
    Multiplier,
    NotImplementedFlag,
    Size,
)
from hpu_runner.ops.contract import Backend, RowOp
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import AttentionSpec, MlpSpec, NormSpec

if TYPE_CHECKING:
    from paddle import Tensor


class Gemma2Config(LlamaConfig):
    """The keys of config.json for Gemma 2."""

    _nullable = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    windows = True

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: ActivationName = Field(default="gelu_tanh", validation_alias="hidden_activation")
    tie_word_embeddings: bool = True
    max_position_embeddings: Size = 8192
    sliding_window: Size | None = 4096
    query_pre_attn_scalar: Multiplier = 256
    attn_logit_softcapping: Multiplier | None = 50.0
    final_logit_softcapping: Multiplier | None = 30.0
    use_bidirectional_attention: NotImplementedFlag = False

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, output=self.attention_bias)

    def is_sliding(self, index: int) -> bool:
        return index % 2 == 0 if self.layer_types is None else super().is_sliding(index)


@dataclass(frozen=True)
class SandwichBlock:
    """Attention and an MLP, each between two norms, and then added to the residual."""

    attention: AttentionSpec
    mlp: MlpSpec
    norms: Sequence[NormSpec]  # all four, in the order they run

    def build(self, backend: Backend, ranks: Ranks) -> Block:
        pre_attention, post_attention, pre_mlp, post_mlp = map(backend.add_norm, self.norms)
        attention, total = backend.attention(self.attention), sum_over(ranks.tensor, backend)
        mlp = feed_forward(self.mlp, None, backend, ranks)

        def block(x: Tensor, residual: Tensor | None, meta: ForwardMeta) -> Hidden:
            x, residual = pre_attention(x, residual)
            x, _ = post_attention(total(attention(x, meta)))
            x, residual = pre_mlp(x, residual)
            return post_mlp(mlp(x))[0], residual

        return block


GemmaConfig = TypeVar("GemmaConfig", bound=Gemma2Config)


class Gemma2(Llama[GemmaConfig]):
    """Gemma 2. It scales the embedding, and its norms' weights are stored less one."""

    names: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)
    config_type: ClassVar[type[ModelConfig]] = Gemma2Config

    def block(self, index: int) -> BlockSpec:
        config, layer = self.config, f"model.layers.{index}"
        attention = self.attention(f"{layer}.self_attn", index)
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        return SandwichBlock(
            replace(attention, soft_cap=config.attn_logit_softcapping),
            self.mlp(f"{layer}.mlp", config.intermediate_size),
            [self.norm(f"{layer}.{name}_layernorm") for name in norms],
        )

    @property
    def score_scale(self) -> float:
        return float(self.config.query_pre_attn_scalar**-0.5)

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        norm = super().norm(name, size)
        return replace(norm, weight=1 + norm.weight.astype(np.float32))

    def after_embedding(self, backend: Backend) -> Sequence[RowOp]:
        return [backend.scale(self.config.hidden_size**0.5)]

    def after_head(self, backend: Backend) -> Sequence[RowOp]:
        if (cap := self.config.final_logit_softcapping) is None:
            return ()
        return [backend.scale(1 / cap), backend.activation("tanh"), backend.scale(cap)]
