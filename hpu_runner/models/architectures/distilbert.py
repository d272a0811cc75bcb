"""DistilBERT: BERT under other names, without token types, and with a ReLU in its classifier."""

from __future__ import annotations

from typing import Any

from pydantic import Field, model_validator

from hpu_runner.models.architectures.bert import Bert, BertConfig, with_any_head
from hpu_runner.models.model_config import ActivationName, Size
from hpu_runner.ops.specs import MlpSpec


class DistilbertConfig(BertConfig):
    """The keys of config.json for DistilBERT."""

    hidden_size: Size = Field(alias="dim")
    intermediate_size: Size = Field(alias="hidden_dim")
    num_hidden_layers: Size = Field(alias="n_layers")
    num_attention_heads: Size = Field(alias="n_heads")
    hidden_act: ActivationName = Field(default="gelu", alias="activation")

    @model_validator(mode="before")
    @classmethod
    def _fixed(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"type_vocab_size": 0, "layer_norm_eps": 1e-12}


class Distilbert(Bert[DistilbertConfig]):
    """DistilBERT, whose classifier has a hidden layer of its own in place of the pooler."""

    names = with_any_head("DistilBert")
    config_type = DistilbertConfig
    prefix = "distilbert"
    pretraining_head = r"vocab_(transform|layer_norm|projector)\.(weight|bias)"
    layers = "transformer.layer"
    attention_parts = (
        *(f"attention.{part}_lin" for part in ("q", "k", "v", "out")),
        "sa_layer_norm",
    )
    mlp_parts = ("ffn.lin1", "ffn.lin2", "output_layer_norm")

    def classifier(self) -> MlpSpec:
        hidden, labels = self.config.hidden_size, len(self.config.labels)
        return MlpSpec(
            up=self.read.linear("pre_classifier", hidden, hidden, bias=True),
            down=self.read.linear("classifier", labels, hidden, bias=True),
            activation="relu",
        )
