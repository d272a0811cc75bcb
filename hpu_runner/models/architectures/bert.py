"""BERT, as an embedding model or, with a pooler and a one-label classifier, as a reranker."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import model_validator

from hpu_runner.models.architectures.base import Architecture
from hpu_runner.models.blocks import PostNormBlock
from hpu_runner.models.files.sentence_files import read_pooling, with_text_rules
from hpu_runner.models.info import ModelInfo, Pooling
from hpu_runner.models.model_config import (
    ActivationName,
    ModelConfig,
    NotImplementedFlag,
    Positive,
    Size,
)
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
)

if TYPE_CHECKING:
    from hpu_runner.models.base import Model


class BertConfig(ModelConfig):
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    hidden_act: ActivationName = "gelu"
    layer_norm_eps: Positive = 1e-12
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: NotImplementedFlag = False
    id2label: dict[str, Any] | None = None
    num_labels: Size = 2

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def reranks(self) -> bool:
        return "BertForSequenceClassification" in self.architectures

    @model_validator(mode="after")
    def _check_together(self) -> BertConfig:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size should be a multiple of num_attention_heads")
        labels = len(self.id2label) if self.id2label else self.num_labels
        if self.reranks and labels != 1:
            raise ValueError(f"a classifier with {labels} labels is not a reranker, which has one")
        return self


class Bert(Architecture[BertConfig]):
    names = (
        "BertModel",
        "BertForSequenceClassification",
        "BertForMaskedLM",
        "BertForPreTraining",
        "BertForNextSentencePrediction",
        "BertForTokenClassification",
        "BertForQuestionAnswering",
        "BertForMultipleChoice",
    )
    config_type = BertConfig

    @property
    def harmless_tensors(self) -> str:  # type: ignore[override]
        """An embedding uses neither the pooler nor the head that the encoder was trained with."""
        unused = r"(bert\.)?(embeddings\.position_ids|pooler\.dense\.(weight|bias))|cls\..*"
        if any(name.startswith("BertFor") for name in self.config.architectures):
            return rf"{unused}|(classifier|qa_outputs)\.(weight|bias)"
        return unused

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        info = replace(
            general,
            max_positions=self.config.max_position_embeddings,
            num_token_types=self.config.type_vocab_size,
            eos_token_ids=(),
        )
        info = with_text_rules(folder, info)
        if self.config.reranks:
            return replace(info, job="rerank", pooling=Pooling("first"))
        pooling = read_pooling(folder, has_prefix=bool(info.text_prefix))
        return replace(info, job="embed", pooling=pooling)

    def cache_layout(self) -> CacheLayout:
        """One cache layer, which all layers take in turn, as nothing is kept between steps."""
        return CacheLayout.uniform(1, self.config.num_attention_heads, self.config.head_size)

    def read_all(self) -> None:
        self.embedding()
        self.embedding_norm()
        for index in range(self.config.num_hidden_layers):
            self.block(index)
        self.classifier()

    def build(self, backend: Backend) -> Model:
        from hpu_runner.models.layers.encoder import Encoder

        layers, classifier = range(self.config.num_hidden_layers), self.classifier()
        return Encoder(
            backend.embedding(self.embedding()),
            backend.add_norm(self.embedding_norm()),
            [self.block(i).build(backend, self.ranks) for i in layers],
            None if classifier is None else backend.mlp(classifier),
        )

    def embedding(self) -> EmbeddingSpec:
        config = self.config
        tokens, positions, token_types = (
            self.read.tensor(
                f"{self.root}embeddings.{table}_embeddings.weight", rows, config.hidden_size
            )
            for table, rows in (
                ("word", config.vocab_size),
                ("position", config.max_position_embeddings),
                ("token_type", config.type_vocab_size),
            )
        )
        return EmbeddingSpec(tokens, positions=positions, token_types=token_types)

    def embedding_norm(self) -> NormSpec:
        return self.norm("embeddings")

    def block(self, index: int) -> PostNormBlock:
        config, layer = self.config, f"encoder.layer.{index}"
        hidden, width = config.hidden_size, config.intermediate_size
        query, key, value, output = (
            self.linear(f"{layer}.attention.{part}", hidden, hidden)
            for part in ("self.query", "self.key", "self.value", "output.dense")
        )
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
            ),
            attention_norm=self.norm(f"{layer}.attention.output"),
            mlp=MlpSpec(
                up=self.linear(f"{layer}.intermediate.dense", width, hidden),
                down=self.linear(f"{layer}.output.dense", hidden, width),
                activation=config.hidden_act,
            ),
            mlp_norm=self.norm(f"{layer}.output"),
        )

    def classifier(self) -> MlpSpec | None:
        if not self.config.reranks:
            return None
        hidden = self.config.hidden_size
        return MlpSpec(
            up=self.linear("pooler.dense", hidden, hidden),
            down=self.read.linear("classifier", 1, hidden, bias=True),
            activation="tanh",
        )

    def linear(self, name: str, outputs: int, inputs: int) -> Projection:
        return self.read.linear(f"{self.root}{name}", outputs, inputs, bias=True)

    def norm(self, name: str) -> NormSpec:
        hidden, eps = self.config.hidden_size, self.config.layer_norm_eps
        norm = f"{self.root}{name}.LayerNorm"
        if f"{norm}.gamma" in self.read:  # TensorFlow's names, in the first checkpoints
            weight, bias = (
                self.read.tensor(f"{norm}.{part}", hidden) for part in ("gamma", "beta")
            )
            return NormSpec(weight, eps, centered=True, bias=bias)
        return self.read.norm(norm, hidden, eps, centered=True)

    @cached_property
    def root(self) -> str:
        return "bert." if "bert.embeddings.word_embeddings.weight" in self.read else ""
