"""Gemma 3: Gemma 2 with norms on the heads, and rotary tables of their own in the windowed layers.

Of a checkpoint with a vision tower, the language model alone is read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import model_validator

from hpu_runner.models.architectures.gemma2 import Gemma2, Gemma2Config
from hpu_runner.models.files.json_file import without_nulls
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import Multiplier, Positive, Size
from hpu_runner.models.rotary import RotaryConfig, rotary_table
from hpu_runner.models.tensor_layout import Place, TensorLayout
from hpu_runner.ops.specs import Rotary

# The keys that count beside a `text_config`.
_OUTER_KEYS = (
    *("architectures", "eos_token_id", "quantization_config", "compression_config"),
    *("id2label", "num_labels", "problem_type"),
)


class Gemma3Config(Gemma2Config):
    """The keys of config.json for Gemma 3's language model."""

    # Released configs leave out even the sizes where they are at these defaults.
    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    max_position_embeddings: Size = 131072
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    sliding_window_pattern: Size = 6
    attn_logit_softcapping: None = None  # transformers ignores one, and vLLM applies it
    final_logit_softcapping: Multiplier | None = None

    @classmethod
    def parse(cls, values: dict[str, Any], where: object) -> Gemma3Config:
        text = values.get("text_config")
        if isinstance(text, dict):
            outer = {key: value for key, value in values.items() if key in _OUTER_KEYS}
            values = text | without_nulls(outer)
        return super().parse(values, where)

    def is_sliding(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.sliding_window_pattern != 0
        return super().is_sliding(index)

    @cached_property
    def rope(self) -> RotaryConfig:
        given = self._rope_of("full_attention") | (self.rope_scaling or {})
        return self.parse_rope(given, "rope_scaling" if self.rope_scaling else "rope_parameters")

    @cached_property
    def sliding_rope(self) -> RotaryConfig:
        given = {"rope_theta": self.rope_local_base_freq} | self._rope_of("sliding_attention")
        return self.parse_rope(given, "rope_parameters")

    def _rope_of(self, layer_type: str) -> dict[str, Any]:
        by_type = without_nulls(self.rope_parameters or {})
        if not all(isinstance(settings, dict) for settings in by_type.values()):
            raise ValueError("rope_parameters should hold the settings of each layer type")
        return without_nulls(by_type.get(layer_type, {}))

    @model_validator(mode="after")
    def _check_sliding_rope(self) -> Gemma3Config:
        self.sliding_rope.rotated_size(self.head_size)
        return self


@dataclass
class NestedLayout(TensorLayout):
    """The language model beside a vision tower."""

    body: str
    head: str

    def place(self, name: str, outputs: int) -> Place:
        if name.startswith("model."):
            return Place(self.body + name.removeprefix("model."))
        return Place(self.head + name if name.startswith("lm_head.") else name)


class Gemma3(Gemma2[Gemma3Config]):
    """Gemma 3's language model, by itself or beside a vision tower."""

    names = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    config_type = Gemma3Config
    harmless_tensors = r"(model\.)?(vision_tower|multi_modal_projector)\..*"
    skips_other_inputs = norms_heads = True

    @classmethod
    def tensor_layout(cls, config: Gemma3Config, tensors: Mapping[str, Stored]) -> TensorLayout:
        for body, head in (
            ("language_model.model.", "language_model."),
            ("model.language_model.", ""),
        ):
            if f"{body}embed_tokens.weight" in tensors:
                return NestedLayout(body, head)
        return TensorLayout()

    def layer_rotary(self, index: int) -> Rotary | None:
        return self.sliding_rotary if self.config.is_sliding(index) else self.rotary

    @cached_property
    def sliding_rotary(self) -> Rotary:
        config = self.config
        return rotary_table(config.sliding_rope, config.head_size, self.max_len, interleaved=False)
