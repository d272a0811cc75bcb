"""MPNet: RoBERTa without token types, and with T5's bias by distance in every layer."""

from __future__ import annotations

from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from hpu_runner.models.architectures.bert import BertConfig, with_any_head
from hpu_runner.models.architectures.roberta import Roberta
from hpu_runner.models.architectures.t5 import offset_buckets
from hpu_runner.models.model_config import Size
from hpu_runner.ops.specs import Weights

_BUCKETS, _REACH = 32, 128  # transformers uses these, whatever the config says


class MpnetConfig(BertConfig):
    """The keys of config.json for MPNet."""

    type_vocab_size: Annotated[int, BeforeValidator(lambda _: 0)] = 0
    relative_attention_num_buckets: Annotated[Size, Field(ge=_BUCKETS)] = _BUCKETS

    @property
    def first_position(self) -> int:
        return 2


class Mpnet(Roberta[MpnetConfig]):
    """MPNet. Its layers share one table of biases."""

    names = with_any_head("MPNet")
    config_type = MpnetConfig
    prefix = "mpnet"
    attention_parts = (*(f"attention.attn.{part}" for part in "qkvo"), "attention.LayerNorm")

    @cached_property
    def position_bias(self) -> Weights:
        config, name = self.config, f"{self.root}encoder.relative_attention_bias.weight"
        shape = config.relative_attention_num_buckets, config.num_attention_heads
        table = self.read.tensor(name, *shape)
        return np.ascontiguousarray(table[offset_buckets(_BUCKETS, _REACH, both_ways=True)].T)
