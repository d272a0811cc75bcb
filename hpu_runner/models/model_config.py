"""The base of each architecture's view of config.json."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import read_object, without_nulls
from hpu_runner.ops.specs import Activation
from hpu_runner.validation import Float, Int, Settings

_Fields = TypeVar("_Fields", bound="Fields")

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def activation(name: object) -> Any:
    """What the ops call the activation that transformers calls `name`."""
    if str(name) not in _ACTIVATIONS:
        raise ValueError(f"should be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[str(name)]


def _refuse(value: object) -> object:
    if value:
        raise ValueError("not implemented")
    return False


Size = Annotated[Int, Field(ge=1, lt=2**31)]
Count = Annotated[Int, Field(ge=0, lt=2**31)]
Positive = Annotated[Float, Field(ge=1e-30, le=1e30)]  # stays finite and above 0 in float32
Multiplier = Annotated[Float, Field(ge=1e-6, le=1e6)]  # so do its square and its inverse
ActivationName = Annotated[Activation, BeforeValidator(activation)]
NotImplementedFlag = Annotated[bool, BeforeValidator(_refuse)]  # must be absent, false or empty


class Fields(Settings):
    """The keys that change what a model computes. The many others are for training and tools."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())
    _error = ModelError

    @classmethod
    def parse(cls: type[_Fields], values: dict[str, Any], where: object) -> _Fields:
        off = {key: None for key in cls._nullable if key in values}
        try:
            return cls(**off | without_nulls(values))
        except ModelError as error:
            raise ModelError(f"{where}: {error}") from None

    @classmethod
    def read_optional(cls: type[_Fields], path: Path) -> _Fields:
        """An absent file leaves every key at its default."""
        return cls.parse(read_object(path) if path.exists() else {}, path)


class SpecialTokens(Fields):
    """What config.json and generation_config.json may both say."""

    eos_token_id: tuple[Int, ...] = ()
    decoder_start_token_id: Count | None = None

    @field_validator("eos_token_id", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return value if isinstance(value, list) else [value]


class ModelConfig(SpecialTokens):
    """The keys of config.json that every architecture reads. Defaults are those of transformers."""

    architectures: tuple[str, ...] = ()
    vocab_size: Size
    quantization_config: Any = None
    compression_config: Any = None  # its name in older compressed-tensors checkpoints
    add_cross_attention: NotImplementedFlag = False
    pruned_heads: NotImplementedFlag = False
    per_layer_config: NotImplementedFlag = False
    # Any model may carry these, so they are checked only for a classifier.
    id2label: Any = None
    num_labels: Any = 2
    problem_type: Any = None
    pad_token_id: Any = None

    @property
    def classifies(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.architectures)

    @property
    def generates(self) -> bool:
        """Whether a decoder is under its language head. A name like `LlamaModel` has no head."""
        bare = [re.search(r"(?<!Head)(?<!Heads)Model$", name) for name in self.architectures]
        return not self.classifies and not (bare and all(bare))

    @property
    def labels(self) -> tuple[str, ...]:
        """A classifier's, in the order of its logits."""
        values = {"id2label": self.id2label, "num_labels": self.num_labels}
        return _Labels.parse(values, "config.json").in_order


class _Labels(Fields):
    """The keys of config.json that name a classifier's labels."""

    id2label: dict[str, Any] = Field(default_factory=dict)
    num_labels: Annotated[Int, Field(ge=1, le=2**20)] = 2

    @property
    def in_order(self) -> tuple[str, ...]:
        count = len(self.id2label) or self.num_labels
        return tuple(str(self.id2label.get(str(at), f"LABEL_{at}")) for at in range(count))

    @model_validator(mode="after")
    def _check_names(self) -> _Labels:
        count = len(self.id2label)
        if count > 1 and self.id2label.keys() != set(map(str, range(count))):
            raise ValueError(f"id2label should have the keys 0 to {count - 1}")
        if len(set(self.in_order)) < count:
            raise ValueError("id2label gives two labels the same name")
        return self
