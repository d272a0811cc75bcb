"""SmolLM3: Llama with no rotary embedding in some layers."""

from __future__ import annotations

from pydantic import model_validator

from hpu_runner.models.architectures.llama import Llama, LlamaConfig
from hpu_runner.models.model_config import Count, Positive, Size
from hpu_runner.ops.specs import Rotary


class SmolLm3Config(LlamaConfig):
    """The keys of config.json for SmolLM3."""

    windows = True

    num_key_value_heads: Size | None = 4
    tie_word_embeddings: bool = True
    max_position_embeddings: Size = 32768
    rope_theta: Positive = 2_000_000.0
    use_sliding_window: bool = False
    no_rope_layers: tuple[Count, ...] | None = None  # despite its name, 1 where a layer rotates
    no_rope_layer_interval: Size = 4

    def rotates(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        return bool(self.no_rope_layers[index])

    def is_sliding(self, index: int) -> bool:
        if self.layer_types is None:
            return self.use_sliding_window and not self.rotates(index)
        return super().is_sliding(index)

    @model_validator(mode="after")
    def _check_layers(self) -> SmolLm3Config:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers should name every one of num_hidden_layers")
        return self


class SmolLm3(Llama[SmolLm3Config]):
    """SmolLM3. Its config says which layers are rotated."""

    names = ("SmolLM3ForCausalLM",)
    config_type = SmolLm3Config

    def layer_rotary(self, index: int) -> Rotary | None:
        return self.rotary if self.config.rotates(index) else None
