"""GPT-2: learned positions, LayerNorm and a plain MLP. Projections are stored [in, out]."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pydantic import model_validator

from hpu_runner.models.architectures.base import DecoderOnly
from hpu_runner.models.blocks import BlockSpec, PreNormBlock
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import ActivationName, ModelConfig, Positive, Size
from hpu_runner.models.sharding import Heads, split_evenly, split_heads, split_vocabulary
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import (
    AttentionSpec,
    EmbeddingSpec,
    KeyValueSpec,
    MlpSpec,
    NormSpec,
    Projection,
)


class Gpt2Config(ModelConfig):
    """The keys of config.json for GPT-2."""

    n_embd: Size
    n_head: Size
    n_layer: Size
    n_inner: Size | None = None
    n_positions: Size = 1024
    activation_function: ActivationName = "gelu_tanh"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @model_validator(mode="after")
    def _check_heads(self) -> Gpt2Config:
        if self.n_embd % self.n_head:
            raise ValueError("n_embd should be a multiple of n_head")
        return self


class Gpt2(DecoderOnly[Gpt2Config]):
    """GPT-2. One stored matrix holds its query, key and value projections."""

    names = ("GPT2LMHeadModel",)
    config_type = Gpt2Config
    harmless_tensors = r".*\.attn\.(bias|masked_bias)"  # the causal mask

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        return replace(general, max_positions=self.config.n_positions)

    @property
    def num_layers(self) -> int:
        return self.config.n_layer

    def cache_layout(self) -> CacheLayout:
        return CacheLayout.uniform(self.config.n_layer, self.heads.kv_count, self.config.head_size)

    def embedding(self) -> EmbeddingSpec:
        config = self.config
        return EmbeddingSpec(
            self.read.vocabulary(f"{self.root}wte.weight", config.vocab_size, config.n_embd),
            first_token=split_vocabulary(config.vocab_size, self.ranks.tensor).start,
            vocab_size=config.vocab_size,
            positions=self.read.once(f"{self.root}wpe.weight", config.n_positions, config.n_embd),
        )

    def block(self, index: int) -> BlockSpec:
        layer = f"{self.root}h.{index}"
        return PreNormBlock(
            self.norm(f"{layer}.ln_1"),
            self.attention(f"{layer}.attn", index),
            self.norm(f"{layer}.ln_2"),
            self.mlp(f"{layer}.mlp"),
        )

    def final_norm(self) -> NormSpec:
        return self.norm(f"{self.root}ln_f")

    def head(self) -> Projection | None:
        config, table = self.config, f"{self.root}wte.weight"
        return self.read.head(
            table, config.vocab_size, config.n_embd, tied=config.tie_word_embeddings
        )

    def attention(self, name: str, index: int) -> AttentionSpec:
        config, hidden, rows = self.config, self.config.n_embd, self.heads.rows
        query, key, value = (
            self.widen(f"{name}.c_attn", 3 * hidden, slice(start + rows.start, start + rows.stop))
            for start in (0, hidden, 2 * hidden)
        )
        scale = config.head_size**-0.5 if config.scale_attn_weights else 1.0
        return AttentionSpec(
            query=query,
            key_value=KeyValueSpec(key, value),
            output=self.narrow(f"{name}.c_proj", hidden, rows),
            num_heads=self.heads.count,
            num_kv_heads=self.heads.kv_count,
            head_dim=config.head_size,
            scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
            cache_layer=index,
        )

    def mlp(self, name: str) -> MlpSpec:
        width = self.config.n_inner or 4 * self.config.n_embd
        units = split_evenly(width, "MLP units", self.ranks.tensor)
        return MlpSpec(
            up=self.widen(f"{name}.c_fc", width, units),
            down=self.narrow(f"{name}.c_proj", width, units),
            activation=self.config.activation_function,
        )

    def widen(self, name: str, width: int, units: slice) -> Projection:
        hidden = self.config.n_embd
        spec = self.read.matrix(f"{name}.weight", width, hidden, rows=units, transposed=True)
        return replace(spec, bias=self.read.tensor(f"{name}.bias", width, part=(units,)))

    def narrow(self, name: str, width: int, units: slice) -> Projection:
        hidden = self.config.n_embd
        spec = self.read.matrix(f"{name}.weight", hidden, width, columns=units, transposed=True)
        return replace(spec, bias=self.read.once(f"{name}.bias", hidden))

    def norm(self, name: str) -> NormSpec:
        config = self.config
        return self.read.norm(name, config.n_embd, config.layer_norm_epsilon, centered=True)

    @cached_property
    def root(self) -> str:
        return "" if "wte.weight" in self.read else "transformer."

    @cached_property
    def heads(self) -> Heads:
        config = self.config
        return split_heads(config.n_head, config.n_head, config.head_size, self.ranks.tensor)
