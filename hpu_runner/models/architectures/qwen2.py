"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value."""

from __future__ import annotations

from hpu_runner.models.architectures.llama import Biases, Llama, LlamaConfig
from hpu_runner.models.model_config import Count, Size


class Qwen2Config(LlamaConfig):
    """The keys of config.json for Qwen2."""

    windows = True

    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: Count = 28  # the first layer that has the window

    @property
    def biases(self) -> Biases:
        return Biases(qkv=True)

    def is_sliding(self, index: int) -> bool:
        if self.layer_types is None and index < self.max_window_layers:
            return False
        return self.use_sliding_window and super().is_sliding(index)


class Qwen2(Llama[Qwen2Config]):
    """Qwen2 and Qwen2.5. Their config holds all that differs from Llama."""

    names = ("Qwen2ForCausalLM",)
    config_type = Qwen2Config
