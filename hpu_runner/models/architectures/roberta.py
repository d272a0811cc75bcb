"""RoBERTa and XLM-RoBERTa: BERT whose positions start after the padding's, under another head."""

from __future__ import annotations

from typing import ClassVar

from hpu_runner.models.architectures.bert import Bert, BertConfig, BertLikeConfig, with_any_head
from hpu_runner.models.model_config import Count, ModelConfig
from hpu_runner.ops.specs import MlpSpec


class RobertaConfig(BertConfig):
    """The keys of config.json for RoBERTa."""

    pad_token_id: Count = 1

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


class Roberta(Bert[BertLikeConfig]):
    """RoBERTa and XLM-RoBERTa. A classifier has a hidden layer in place of BERT's pooler."""

    names: ClassVar[tuple[str, ...]] = (*with_any_head("Roberta"), *with_any_head("XLMRoberta"))
    config_type: ClassVar[type[ModelConfig]] = RobertaConfig
    prefix = "roberta"
    pretraining_head = r"lm_head\..*"

    def classifier(self) -> MlpSpec:
        hidden, labels = self.config.hidden_size, len(self.config.labels)
        return MlpSpec(
            up=self.read.linear("classifier.dense", hidden, hidden, bias=True),
            down=self.read.linear("classifier.out_proj", labels, hidden, bias=True),
            activation="tanh",
        )
