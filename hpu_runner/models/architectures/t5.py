"""T5 and Flan-T5: an encoder and a decoder, with a learned bias for each distance."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from hpu_runner.errors import ModelError
from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.architectures.base import Architecture, build_head
from hpu_runner.models.blocks import Block, Hidden, PreNormBlock
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import ModelConfig, Positive, Size, activation
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import (
    Activation,
    AttentionSpec,
    EmbeddingSpec,
    KeyValueSpec,
    MlpSpec,
    NormSpec,
    Projection,
    Span,
    Weights,
)

if TYPE_CHECKING:
    from paddle import Tensor

    from hpu_runner.models.base import Model


class T5Config(ModelConfig):
    """The keys of config.json for T5."""

    d_model: Size
    d_kv: Size
    d_ff: Size
    num_heads: Size
    num_layers: Size
    num_decoder_layers: Size | None = None
    n_positions: Size = 512
    relative_attention_num_buckets: Annotated[Size, Field(ge=4)] = 32
    relative_attention_max_distance: Annotated[Size, Field(le=2**16)] = 128
    layer_norm_epsilon: Positive = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None  # older configs imply it by tying

    @property
    def decoder_layers(self) -> int:
        return self.num_decoder_layers or self.num_layers

    @property
    def activation(self) -> Activation:
        implied = self.feed_forward_proj.replace("gated-gelu", "gelu_new").removeprefix("gated-")
        name: Activation = activation(self.dense_act_fn or implied)
        return name

    @model_validator(mode="after")
    def _check_together(self) -> T5Config:
        try:
            _ = self.activation
        except ValueError:
            named = self.dense_act_fn or self.feed_forward_proj
            raise ValueError(f"feed_forward_proj: {named!r} is not implemented") from None
        if self.relative_attention_max_distance <= self.relative_attention_num_buckets // 2:
            raise ValueError("relative_attention_max_distance is too short for the buckets")
        return self


@dataclass(frozen=True)
class CrossBlock:
    """A decoder block: self-attention, attention to the source text, and an MLP."""

    attention_norm: NormSpec
    attention: AttentionSpec
    cross_norm: NormSpec
    cross_attention: AttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec

    def build(self, backend: Backend, ranks: Ranks) -> Block:
        norms = (self.attention_norm, self.cross_norm, self.mlp_norm)
        attention_norm, cross_norm, mlp_norm = map(backend.add_norm, norms)
        attention, cross_attention = map(backend.attention, (self.attention, self.cross_attention))
        mlp = backend.mlp(self.mlp)

        def block(x: Tensor, residual: Tensor | None, meta: ForwardMeta) -> Hidden:
            x, residual = attention_norm(x, residual)
            x, residual = cross_norm(attention(x, meta), residual)
            x, residual = mlp_norm(cross_attention(x, meta), residual)
            return mlp(x), residual

        return block


class T5(Architecture[T5Config]):
    """T5. A decoder layer's cache holds the source's keys and values, then the target's."""

    names = ("T5ForConditionalGeneration", "T5WithLMHeadModel")
    config_type = T5Config
    has_encoder_and_decoder = True
    harmless_tensors = (
        r"(en|de)coder\.embed_tokens\.weight"  # copies of the shared table
        r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    )

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        start = general.decoder_start_token_id
        if start is None or start >= self.config.vocab_size:
            raise ModelError(f"{folder} names no decoder_start_token_id in its vocabulary")
        return replace(general, max_positions=2 * self.config.n_positions)

    def cache_layout(self) -> CacheLayout:
        return CacheLayout.uniform(
            self.config.decoder_layers, self.config.num_heads, self.config.d_kv
        )

    def read_all(self) -> None:
        self.embedding()
        for index in range(self.config.num_layers):
            self.encoder_block(index)
        self.encoder_norm()
        for index in range(self.config.decoder_layers):
            self.decoder_block(index)
            self.source_key_value(index)
        self.decoder_norm()
        self.head()

    def build(self, backend: Backend) -> Model:
        from hpu_runner.models.layers.encoder_decoder import EncoderDecoder

        encoder, decoder = range(self.config.num_layers), range(self.config.decoder_layers)
        embedding = backend.embedding(self.embedding())
        return EncoderDecoder(
            embedding,
            head=build_head(self.head(), embedding, backend),
            encoder_blocks=[self.encoder_block(i).build(backend, self.ranks) for i in encoder],
            encoder_norm=backend.add_norm(self.encoder_norm()),
            cache_writers=[backend.cache_writer(self.source_key_value(i), i) for i in decoder],
            blocks=[self.decoder_block(i).build(backend, self.ranks) for i in decoder],
            norm=backend.add_norm(self.decoder_norm()),
        )

    def embedding(self) -> EmbeddingSpec:
        config = self.config
        return EmbeddingSpec(self.read.tensor("shared.weight", config.vocab_size, config.d_model))

    def encoder_block(self, index: int) -> PreNormBlock:
        layer = f"encoder.block.{index}.layer"
        own = f"{layer}.0.SelfAttention"
        # Cache layer 0 is scratch until the encoder's output is written over it.
        attention = self.attention(own, self.key_value(own), 0, Span.SOURCE, self.encoder_bias)
        return PreNormBlock(
            self.norm(f"{layer}.0.layer_norm"),
            attention,
            self.norm(f"{layer}.1.layer_norm"),
            self.mlp(f"{layer}.1.DenseReluDense"),
        )

    def encoder_norm(self) -> NormSpec:
        return self.norm("encoder.final_layer_norm")

    def decoder_block(self, index: int) -> CrossBlock:
        layer = f"decoder.block.{index}.layer"
        own = f"{layer}.0.SelfAttention"
        return CrossBlock(
            self.norm(f"{layer}.0.layer_norm"),
            self.attention(own, self.key_value(own), index, Span.CAUSAL, self.decoder_bias),
            self.norm(f"{layer}.1.layer_norm"),
            self.attention(f"{layer}.1.EncDecAttention", None, index, Span.SOURCE, None),
            self.norm(f"{layer}.2.layer_norm"),
            self.mlp(f"{layer}.2.DenseReluDense"),
        )

    def source_key_value(self, index: int) -> KeyValueSpec:
        """What makes a decoder layer's keys and values of the encoder's output."""
        return self.key_value(f"decoder.block.{index}.layer.1.EncDecAttention")

    def decoder_norm(self) -> NormSpec:
        """The original T5 scales the head's input; that folds into this norm's weight."""
        config, norm = self.config, self.norm("decoder.final_layer_norm")
        scaled = config.scale_decoder_outputs
        if not (config.tie_word_embeddings if scaled is None else scaled):
            return norm
        return replace(norm, weight=norm.weight.astype(np.float32) * config.d_model**-0.5)

    def head(self) -> Projection | None:
        config = self.config
        return self.read.head(
            "shared.weight", config.vocab_size, config.d_model, tied=config.tie_word_embeddings
        )

    def key_value(self, name: str) -> KeyValueSpec:
        hidden, width = self.config.d_model, self.config.num_heads * self.config.d_kv
        key, value = (self.read.linear(f"{name}.{part}", width, hidden) for part in "kv")
        return KeyValueSpec(key, value)

    def attention(
        self,
        name: str,
        key_value: KeyValueSpec | None,
        layer: int,
        span: Span,
        bias: Weights | None,
    ) -> AttentionSpec:
        config = self.config
        hidden, width = config.d_model, config.num_heads * config.d_kv
        return AttentionSpec(
            query=self.read.linear(f"{name}.q", width, hidden),
            key_value=key_value,
            output=self.read.linear(f"{name}.o", hidden, width),
            num_heads=config.num_heads,
            num_kv_heads=config.num_heads,
            head_dim=config.d_kv,
            scale=1.0,
            cache_layer=layer,
            span=span,
            position_bias=bias,
        )

    def mlp(self, name: str) -> MlpSpec:
        config, linear = self.config, self.read.linear
        gated = config.feed_forward_proj.startswith("gated-")
        return MlpSpec(
            gate=linear(f"{name}.wi_0", config.d_ff, config.d_model) if gated else None,
            up=linear(f"{name}.wi_1" if gated else f"{name}.wi", config.d_ff, config.d_model),
            down=linear(f"{name}.wo", config.d_model, config.d_ff),
            activation=config.activation,
        )

    def norm(self, name: str) -> NormSpec:
        return self.read.norm(name, self.config.d_model, self.config.layer_norm_epsilon)

    @cached_property
    def encoder_bias(self) -> Weights:
        return self.position_bias("encoder")

    @cached_property
    def decoder_bias(self) -> Weights:
        return self.position_bias("decoder")

    def position_bias(self, stack: str) -> Weights:
        """The bias by distance, [heads, 2 * reach + 1]. A stack's first layer holds it for all."""
        count = self.config.relative_attention_num_buckets
        reach = self.config.relative_attention_max_distance
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = self.read.tensor(name, count, self.config.num_heads)
        buckets = offset_buckets(count, reach, both_ways=stack == "encoder")
        return np.ascontiguousarray(table[buckets].T)


def offset_buckets(count: int, reach: int, *, both_ways: bool) -> NDArray[Any]:
    """The bucket of each offset from -reach to reach: its own if near, then ever wider ones."""
    offsets = np.arange(-reach, reach + 1)
    count = count // 2 if both_ways else count
    distances = np.abs(offsets) if both_ways else np.maximum(-offsets, 0)
    near = count // 2
    # In float32, as trained: powers of two fall right on the edge of a bucket.
    ratios = np.maximum(distances, near).astype(np.float32) / np.float32(near)
    logs = np.log(ratios.astype(np.float64)).astype(np.float32)
    far = near + (logs / np.float32(math.log(reach / near)) * np.float32(count - near)).astype(int)
    buckets = np.where(distances < near, distances, np.minimum(far, count - 1))
    return buckets + count * (offsets > 0) if both_ways else buckets
