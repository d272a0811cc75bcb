"""BERT: an encoder that embeds or, under a classifier, reranks and classifies."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, TypeVar

from pydantic import model_validator

from hpu_runner.models.architectures.base import Architecture
from hpu_runner.models.blocks import PostNormBlock
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import (
    ActivationName,
    Count,
    ModelConfig,
    NotImplementedFlag,
    Positive,
    Size,
)
from hpu_runner.models.pooling_jobs import as_classifier, as_embedder
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.specs import (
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
    from hpu_runner.models.base import Model


class BertConfig(ModelConfig):
    """The keys of config.json for BERT."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-12
    max_position_embeddings: Size = 512
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: NotImplementedFlag = False

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def first_position(self) -> int:
        """The row of the position table that a text starts at."""
        return 0

    @model_validator(mode="after")
    def _check_together(self) -> BertConfig:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size should be a multiple of num_attention_heads")
        if self.first_position + 2 > self.max_position_embeddings:
            raise ValueError("max_position_embeddings leaves no room for a text")
        return self


def with_any_head(stem: str) -> tuple[str, ...]:
    """An encoder's names in transformers. It embeds under any head but a sequence classifier."""
    heads = "SequenceClassification", "MaskedLM", "TokenClassification", "QuestionAnswering"
    return f"{stem}Model", *(f"{stem}For{head}" for head in (*heads, "MultipleChoice"))


BertLikeConfig = TypeVar("BertLikeConfig", bound=BertConfig)


class Bert(Architecture[BertLikeConfig]):
    """BERT, and the base of the other encoders, which mostly rename its tensors."""

    names: ClassVar[tuple[str, ...]] = (
        *with_any_head("Bert"),
        "BertForPreTraining",
        "BertForNextSentencePrediction",
    )
    config_type: ClassVar[type[ModelConfig]] = BertConfig

    # The names of the tensors.
    prefix: ClassVar[str] = "bert"  # of the encoder's, in a checkpoint with a head
    pretraining_head: ClassVar[str] = r"cls\..*"
    layers: ClassVar[str] = "encoder.layer"
    attention_parts: ClassVar[tuple[str, ...]] = (  # query, key, value, output, norm
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
    )
    mlp_parts: ClassVar[tuple[str, ...]] = (
        "intermediate.dense",
        "output.dense",
        "output.LayerNorm",
    )

    @property
    def harmless_tensors(self) -> str:  # type: ignore[override]
        """An embedding uses neither the pooler nor the head that the encoder was trained with."""
        unused = rf"({self.prefix}\.)?(embeddings\.position_ids|pooler\.dense\.(weight|bias))"
        if any("For" in name for name in self.config.architectures):
            unused += r"|((pre_)?classifier|qa_outputs)\.(weight|bias)"
        return f"{unused}|{self.pretraining_head}"

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        config = self.config
        info = replace(
            general,
            max_positions=config.max_position_embeddings - config.first_position,
            num_token_types=config.type_vocab_size,
            is_encoder=True,
        )
        return (
            as_classifier(folder, info, config) if config.classifies else as_embedder(folder, info)
        )

    def cache_layout(self) -> CacheLayout:
        """One cache layer, which all layers take in turn, as nothing is kept between steps."""
        return CacheLayout.uniform(1, self.config.num_attention_heads, self.config.head_size)

    def read_all(self) -> None:
        self.embedding()
        self.embedding_norm()
        for index in range(self.config.num_hidden_layers):
            self.block(index)
        if self.config.classifies:
            self.classifier()

    def build(self, backend: Backend) -> Model:
        from hpu_runner.models.layers.encoder import Encoder

        return Encoder(
            backend.embedding(self.embedding()),
            backend.add_norm(self.embedding_norm()),
            [
                self.block(i).build(backend, self.ranks)
                for i in range(self.config.num_hidden_layers)
            ],
            backend.mlp(self.classifier()) if self.config.classifies else None,
        )

    def embedding(self) -> EmbeddingSpec:
        config, types = self.config, self.config.type_vocab_size

        def table(kind: str, rows: int, first: int = 0) -> Weights:
            name = f"{self.root}embeddings.{kind}_embeddings.weight"
            return self.read.tensor(name, rows, config.hidden_size, part=(slice(first, None),))

        return EmbeddingSpec(
            table("word", config.vocab_size),
            positions=table("position", config.max_position_embeddings, config.first_position),
            token_types=table("token_type", types) if types else None,
        )

    def embedding_norm(self) -> NormSpec:
        return self.norm("embeddings.LayerNorm")

    def block(self, index: int) -> PostNormBlock:
        config, layer = self.config, f"{self.layers}.{index}"
        hidden, width = config.hidden_size, config.intermediate_size
        *projections, attention_norm = (f"{layer}.{part}" for part in self.attention_parts)
        query, key, value, output = (self.linear(name, hidden, hidden) for name in projections)
        up, down, mlp_norm = (f"{layer}.{part}" for part in self.mlp_parts)
        return PostNormBlock(
            attention=AttentionSpec(
                query=query,
                key_value=KeyValueSpec(key, value),
                output=output,
                num_heads=config.num_attention_heads,
                num_kv_heads=config.num_attention_heads,
                head_dim=config.head_size,
                scale=config.head_size**-0.5,
                cache_layer=0,
                span=Span.SOURCE,
                position_bias=self.position_bias,
            ),
            attention_norm=self.norm(attention_norm),
            mlp=MlpSpec(
                up=self.linear(up, width, hidden),
                down=self.linear(down, hidden, width),
                activation=config.hidden_act,
            ),
            mlp_norm=self.norm(mlp_norm),
        )

    @cached_property
    def position_bias(self) -> Weights | None:
        return None

    def classifier(self) -> MlpSpec:
        hidden = self.config.hidden_size
        return MlpSpec(
            up=self.linear("pooler.dense", hidden, hidden),
            down=self.read.linear("classifier", len(self.config.labels), hidden, bias=True),
            activation="tanh",
        )

    def linear(self, name: str, outputs: int, inputs: int) -> Projection:
        return self.read.linear(f"{self.root}{name}", outputs, inputs, bias=True)

    def norm(self, name: str) -> NormSpec:
        hidden, eps = self.config.hidden_size, self.config.layer_norm_eps
        norm = f"{self.root}{name}"
        if f"{norm}.gamma" in self.read:  # TensorFlow's names, in the first checkpoints
            weight, bias = (
                self.read.tensor(f"{norm}.{part}", hidden) for part in ("gamma", "beta")
            )
            return NormSpec(weight, eps, centered=True, bias=bias)
        return self.read.norm(norm, hidden, eps, centered=True)

    @cached_property
    def root(self) -> str:
        return f"{self.prefix}." * (f"{self.prefix}.embeddings.word_embeddings.weight" in self.read)
