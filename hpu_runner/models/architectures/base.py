"""An architecture turns a config and named tensors into the specs of a model's ops.

Specs are made on demand, a block at a time. The same methods check a checkpoint from its headers,
count a rank's weights, and feed the back end that loads it, so the three cannot disagree.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, TypedDict, TypeVar

from hpu_runner.models.blocks import BlockSpec, sum_over
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import ModelConfig
from hpu_runner.models.tensor_layout import TensorLayout
from hpu_runner.models.weight_reader import WeightReader
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import Backend, Embedding, RowOp
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import EmbeddingSpec, NormSpec, Projection

if TYPE_CHECKING:
    from hpu_runner.models.base import Model

Config = TypeVar("Config", bound=ModelConfig)


class CachePlace(TypedDict):
    """The fields of a layer's attention spec that say where it caches, and how far back it sees."""

    cache_group: int
    cache_layer: int
    window: int | None


class Architecture(ABC, Generic[Config]):
    """One family of checkpoints, as one rank sees it."""

    names: ClassVar[tuple[str, ...]]  # what config.json's `architectures` may say
    config_type: ClassVar[type[ModelConfig]]
    harmless_tensors: ClassVar[str] = ""  # a pattern for those that may be stored and go unread
    skips_other_inputs: ClassVar[bool] = False  # it runs the text part of a model that takes more
    splits_over_ranks: ClassVar[bool] = False
    has_encoder_and_decoder: ClassVar[bool] = False

    def __init__(self, config: Config, read: WeightReader, ranks: Ranks, max_len: int) -> None:
        self.config = config
        self.read = read
        self.ranks = ranks
        self.max_len = max_len
        self.layout: CacheLayout | None = None  # the cache that it is built for; None in rehearsal
        # What a decoder's `build` does to each block's spec, given its index.
        self.edit_block: Callable[[int, BlockSpec], BlockSpec] = lambda index, spec: spec

    @classmethod
    def has_name(cls, name: str) -> bool:
        return name in cls.names

    @classmethod
    def tensor_layout(cls, config: Config, tensors: Mapping[str, Stored]) -> TensorLayout:
        """Where these files keep the tensors that the other methods ask for."""
        return TensorLayout()

    @abstractmethod
    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        """`general`, with the length limit and whatever else is particular to this model."""

    @abstractmethod
    def cache_layout(self) -> CacheLayout:
        """What its layers cache, as if none had a window."""

    def windows(self) -> list[int | None]:
        """Each layer's sliding window, if any has one."""
        return []

    @abstractmethod
    def read_all(self) -> None:
        """Make every spec once."""

    @abstractmethod
    def build(self, backend: Backend) -> Model:
        """Make every spec into an op. Only this may import `layers`, and Paddle with them."""


class DecoderOnly(Architecture[Config]):
    """An embedding, blocks and a last norm, under a language head, a classifier or neither."""

    splits_over_ranks = True

    @classmethod
    def has_name(cls, name: str) -> bool:
        """It also runs under a classifier, and without a head."""
        stems = {re.sub("ForCausalLM$|LMHeadModel$", "", known) for known in cls.names}
        stem = re.sub("(Text)?(ForSequenceClassification|Model)$", "", name)
        return name in cls.names or stem in stems - {name}

    @property
    @abstractmethod
    def num_layers(self) -> int: ...

    @abstractmethod
    def embedding(self) -> EmbeddingSpec: ...

    @abstractmethod
    def block(self, index: int) -> BlockSpec: ...

    @abstractmethod
    def final_norm(self) -> NormSpec: ...

    @abstractmethod
    def head(self) -> Projection | None:
        """The projection to logits, or None where it is tied to the embedding."""

    def window(self, index: int) -> int | None:
        """How many positions this layer's queries see, their own included. None is all."""
        return None

    def windows(self) -> list[int | None]:
        return [self.window(index) for index in range(self.num_layers)]

    def cache_place(self, index: int) -> CachePlace:
        if self.layout is None or not self.layout.places:
            return CachePlace(cache_group=0, cache_layer=index, window=None)
        group, layer = self.layout.places[index]
        return CachePlace(cache_group=group, cache_layer=layer, window=self.layout.windows[group])

    def classifier(self) -> Projection | None:
        """The projection to the logits of labels, in place of a head. Each rank has all of it."""
        if not self.config.classifies:
            return None
        hidden = len(self.final_norm().weight)
        return self.read.linear("score", len(self.config.labels), hidden)

    def after_embedding(self, backend: Backend) -> Sequence[RowOp]:
        """The ops between the embedding and the first block."""
        return ()

    def after_head(self, backend: Backend) -> Sequence[RowOp]:
        """The ops that finish the logits, each value on its own."""
        return ()

    def read_all(self) -> None:
        self.embedding()
        for index in range(self.num_layers):
            self.block(index)
        self.final_norm()
        if self.config.generates:
            self.head()
        self.classifier()

    def build(self, backend: Backend) -> Model:
        from hpu_runner.models.layers.decoder import Decoder

        # The largest tensors go first: each is in memory twice while it is packed.
        embedding = backend.embedding(self.embedding())
        head = self._build_head(embedding, backend) if self.config.generates else None
        blocks = [
            self.edit_block(index, self.block(index)).build(backend, self.ranks)
            for index in range(self.num_layers)
        ]
        norm = backend.add_norm(self.final_norm())
        enter = _in_turn([*self.after_embedding(backend), sum_over(self.ranks.tensor, backend)])
        labels = self.classifier()
        classifier = None if labels is None else backend.head(labels)
        return Decoder(
            lambda ids, meta: enter(embedding(ids, meta)), blocks, norm, head, classifier
        )

    def _build_head(self, embedding: Embedding, backend: Backend) -> RowOp:
        ops = [build_head(self.head(), embedding, backend), *self.after_head(backend)]
        if self.ranks.tensor.size > 1:
            ops.append(backend.gather_vocab(self.ranks.tensor, self.config.vocab_size))
        return _in_turn(ops)


def _in_turn(ops: Sequence[RowOp]) -> RowOp:
    return lambda x: reduce(lambda y, op: op(y), ops, x)


def build_head(spec: Projection | None, embedding: Embedding, backend: Backend) -> RowOp:
    """The op that makes logits. Without weights of its own, it is tied to the embedding."""
    return embedding.tied_head() if spec is None else backend.head(spec)
