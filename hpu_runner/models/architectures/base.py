"""An architecture turns a config and named tensors into the specs of a model's ops.

Specs are made on demand, a block at a time. The same methods check a checkpoint from its headers,
count a rank's weights, and feed the layers that load it, so the three cannot disagree.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import ModelConfig
from hpu_runner.models.weight_reader import WeightReader
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import (
    AttentionSpec,
    CacheShape,
    EmbeddingSpec,
    ExpertsSpec,
    MlpSpec,
    NormSpec,
    Projection,
)

Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class BlockSpec:
    attention_norm: NormSpec
    attention: AttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec | None  # beside `experts`, the shared experts
    experts: ExpertsSpec | None = None


class Architecture(ABC, Generic[Config]):
    names: ClassVar[tuple[str, ...]]  # what config.json's `architectures` may say
    config_type: ClassVar[type[ModelConfig]]
    harmless_tensors: ClassVar[str] = ""  # a pattern for those that may be stored and go unread
    splits_over_ranks: ClassVar[bool] = False
    has_encoder_and_decoder: ClassVar[bool] = False

    def __init__(self, config: Config, read: WeightReader, ranks: Ranks, max_len: int) -> None:
        self.config = config
        self.read = read
        self.ranks = ranks
        self.max_len = max_len

    @abstractmethod
    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        """`general`, with the length limit and whatever else is particular to this model."""

    @abstractmethod
    def cache_shape(self) -> CacheShape: ...

    @abstractmethod
    def read_all(self) -> None:
        """Make every spec once."""


class DecoderOnly(Architecture[Config]):
    """What `layers.decoder` runs."""

    splits_over_ranks = True

    @abstractmethod
    def embedding(self) -> EmbeddingSpec: ...

    @abstractmethod
    def block(self, index: int) -> BlockSpec: ...

    @abstractmethod
    def final_norm(self) -> NormSpec: ...

    @abstractmethod
    def head(self) -> Projection | None:
        """None ties it to the embedding."""

    def read_all(self) -> None:
        self.embedding()
        for index in range(self.cache_shape().num_layers):
            self.block(index)
        self.final_norm()
        self.head()
