"""Llama: RMS norms, rotary attention with grouped KV heads, and a gated MLP."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from pydantic import model_validator

from hpu_runner.models.architectures.base import DecoderOnly
from hpu_runner.models.blocks import BlockSpec, PreNormBlock
from hpu_runner.models.files.json_file import without_nulls
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import ActivationName, ModelConfig, Positive, Size
from hpu_runner.models.rotary import RotaryConfig, rotary_table
from hpu_runner.models.sharding import Heads, split_evenly, split_heads, split_vocabulary
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import (
    AttentionSpec,
    EmbeddingSpec,
    ExpertsSpec,
    KeyValueSpec,
    MlpSpec,
    NormSpec,
    Projection,
    Rotary,
)


class Biases(NamedTuple):
    """Which projections have a bias."""

    qkv: bool = False
    output: bool = False
    mlp: bool = False


class LlamaConfig(ModelConfig):
    """The keys of config.json for Llama and its relatives."""

    _nullable: ClassVar[tuple[str, ...]] = ("sliding_window",)
    # Whether the family has these. Where transformers would ignore their keys, they are refused.
    windows: ClassVar[bool] = False
    partial_rotary: ClassVar[bool] = False

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: ActivationName = "silu"
    rms_norm_eps: Positive = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Positive = 1.0
    sliding_window: Size | None = None
    layer_types: tuple[str, ...] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def biases(self) -> Biases:
        return Biases(self.attention_bias, self.attention_bias, self.mlp_bias)

    @property
    def qkv_sizes(self) -> dict[str, int]:
        """The outputs of the query, key and value projections."""
        query, key = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        return {"q_proj": query, "k_proj": key, "v_proj": key}

    def is_sliding(self, index: int) -> bool:
        """Whether `sliding_window` applies to this layer."""
        return self.layer_types is None or self.layer_types[index] == "sliding_attention"

    def window(self, index: int) -> int | None:
        """How many keys a query of this layer sees, its own among them. None: all."""
        return self.sliding_window if self.is_sliding(index) else None

    @cached_property
    def rope(self) -> RotaryConfig:
        where = "rope_scaling" if self.rope_scaling else "rope_parameters"
        return self.parse_rope(self.rope_scaling or self.rope_parameters or {}, where)

    def parse_rope(self, given: dict[str, Any], where: str) -> RotaryConfig:
        """The rotary settings in `given`, and the top-level ones that it leaves out."""
        given = without_nulls(given)
        if any(isinstance(value, dict) for value in given.values()) or "mrope_section" in given:
            raise ValueError(f"{where} by layer type or by section are not implemented")
        values = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
            **given,
            "max_position_embeddings": self.max_position_embeddings,
        }
        if self.original_max_position_embeddings:
            values["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = RotaryConfig.parse(values, where)
        if rope.partial_rotary_factor != 1 and not self.partial_rotary:
            raise ValueError("a partial_rotary_factor other than 1 is not implemented")
        rope.rotated_size(self.head_size)
        return rope

    @model_validator(mode="after")
    def _check_attention(self) -> LlamaConfig:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads should be a multiple of num_key_value_heads")
        for kind in self.layer_types or ():
            if kind not in ("full_attention", "sliding_attention"):
                raise ValueError(f"layer_types: {kind!r} is not implemented")
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types should name every one of num_hidden_layers")
        longest = self.rope.max_positions
        slides = self.layer_types is None or "sliding_attention" in self.layer_types
        if slides and not self.windows and (self.sliding_window or longest) < longest:
            raise ValueError(f"a sliding_window ({self.sliding_window}) is not implemented")
        return self


LlamaLikeConfig = TypeVar("LlamaLikeConfig", bound=LlamaConfig)


class Llama(DecoderOnly[LlamaLikeConfig]):
    """Llama, and the base of the other rotary decoders, which override what differs."""

    names: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    config_type: ClassVar[type[ModelConfig]] = LlamaConfig
    harmless_tensors = r".*\.rotary_emb\.inv_freq"
    interleaved_rotary: ClassVar[bool] = False
    norms_heads: ClassVar[bool] = False  # an RMS norm on each head's query and key

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        return replace(general, max_positions=self.config.rope.max_positions)

    @property
    def num_layers(self) -> int:
        return self.config.num_hidden_layers

    def cache_layout(self) -> CacheLayout:
        config = self.config
        return CacheLayout.uniform(config.num_hidden_layers, self.heads.kv_count, config.head_size)

    def embedding(self) -> EmbeddingSpec:
        vocab_size, hidden = self.config.vocab_size, self.config.hidden_size
        return EmbeddingSpec(
            self.read.vocabulary("model.embed_tokens.weight", vocab_size, hidden),
            first_token=split_vocabulary(vocab_size, self.ranks.tensor).start,
            vocab_size=vocab_size,
            untied=not self.config.tie_word_embeddings,
        )

    def block(self, index: int) -> BlockSpec:
        layer = f"model.layers.{index}"
        return PreNormBlock(
            self.norm(f"{layer}.input_layernorm"),
            self.attention(f"{layer}.self_attn", index),
            self.norm(f"{layer}.post_attention_layernorm"),
            *self.feed_forward(f"{layer}.mlp", index),
        )

    def final_norm(self) -> NormSpec:
        return self.norm("model.norm")

    def head(self) -> Projection | None:
        config, table = self.config, "model.embed_tokens.weight"
        return self.read.head(
            table, config.vocab_size, config.hidden_size, tied=config.tie_word_embeddings
        )

    def attention(self, name: str, index: int) -> AttentionSpec:
        config, heads = self.config, self.heads
        hidden, size = config.hidden_size, config.head_size
        width = config.num_attention_heads * size
        query, key, value = self.qkv(name)

        def head_norm(part: str) -> NormSpec | None:
            return self.norm(f"{name}.{part}", size) if self.norms_heads else None

        return AttentionSpec(
            query=query,
            query_norm=head_norm("q_norm"),
            key_value=KeyValueSpec(key, value, head_norm("k_norm")),
            output=self.read.summed_linear(
                f"{name}.o_proj", hidden, width, bias=config.biases.output, columns=heads.rows
            ),
            num_heads=heads.count,
            num_kv_heads=heads.kv_count,
            head_dim=size,
            scale=self.score_scale,
            rotary=self.layer_rotary(index),
            **self.cache_place(index),
        )

    def qkv(self, name: str) -> tuple[Projection, Projection, Projection]:
        """This rank's part of the query, key and value projections."""
        config, heads = self.config, self.heads

        def project(part: str, rows: slice) -> Projection:
            sizes = config.qkv_sizes[part], config.hidden_size
            return self.read.linear(f"{name}.{part}", *sizes, bias=config.biases.qkv, rows=rows)

        query = project("q_proj", heads.rows)
        return query, project("k_proj", heads.kv_rows), project("v_proj", heads.kv_rows)

    def window(self, index: int) -> int | None:
        return self.config.window(index)

    @property
    def score_scale(self) -> float:
        return float(self.config.head_size**-0.5)

    def layer_rotary(self, index: int) -> Rotary | None:
        return self.rotary

    def feed_forward(self, name: str, index: int) -> tuple[MlpSpec | None, ExpertsSpec | None]:
        return self.mlp(name, self.config.intermediate_size), None

    def mlp(self, name: str, width: int) -> MlpSpec:
        read, hidden, bias = self.read, self.config.hidden_size, self.config.biases.mlp
        units = split_evenly(width, "MLP units", self.ranks.tensor)
        return MlpSpec(
            gate=read.linear(f"{name}.gate_proj", width, hidden, bias=bias, rows=units),
            up=read.linear(f"{name}.up_proj", width, hidden, bias=bias, rows=units),
            down=read.summed_linear(f"{name}.down_proj", hidden, width, bias=bias, columns=units),
            activation=self.config.hidden_act,
        )

    def norm(self, name: str, size: int | None = None) -> NormSpec:
        return self.read.norm(name, size or self.config.hidden_size, self.config.rms_norm_eps)

    @cached_property
    def heads(self) -> Heads:
        config = self.config
        return split_heads(
            config.num_attention_heads, config.kv_heads, config.head_size, self.ranks.tensor
        )

    @cached_property
    def rotary(self) -> Rotary:
        rope, size = self.config.rope, self.config.head_size
        return rotary_table(rope, size, self.max_len, interleaved=self.interleaved_rotary)
