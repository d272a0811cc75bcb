"""ERNIE 4.5: Llama with rotary pairs side by side, and one switch for every bias."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import model_validator

from hpu_runner.models.architectures.ernie4_5_paddle import (
    PADDLE_DEFAULTS,
    ernie_layout,
    is_paddle_config,
)
from hpu_runner.models.architectures.llama import Biases, Llama, LlamaConfig
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import ModelConfig, NotImplementedFlag, Positive, Size
from hpu_runner.models.tensor_layout import TensorLayout


class ErnieConfig(LlamaConfig):
    """The keys of config.json for ERNIE 4.5."""

    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    use_bias: bool = False
    tie_word_embeddings: bool = True
    max_position_embeddings: Size = 131072
    rope_theta: Positive = 500_000.0
    remove_tail_layer: NotImplementedFlag = False

    @model_validator(mode="before")
    @classmethod
    def _with_paddle_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return PADDLE_DEFAULTS | values if is_paddle_config(values) else values

    @property
    def biases(self) -> Biases:
        return Biases(self.use_bias, self.use_bias, self.use_bias)


ErnieLikeConfig = TypeVar("ErnieLikeConfig", bound=ErnieConfig)


class Ernie(Llama[ErnieLikeConfig]):
    """ERNIE 4.5, in transformers' layout or in Paddle's."""

    names: ClassVar[tuple[str, ...]] = ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM")
    config_type: ClassVar[type[ModelConfig]] = ErnieConfig
    # The multi-token prediction layer is a draft model for speculative decoding.
    harmless_tensors = rf"{Llama.harmless_tensors}|(model\.|ernie\.)?mtp[_.].*"
    interleaved_rotary = True

    @classmethod
    def tensor_layout(cls, config: ErnieLikeConfig, tensors: Mapping[str, Stored]) -> TensorLayout:
        return ernie_layout(config, tensors)
