"""Qwen2 and Qwen2.5: Llama with biases on the query, key and value."""

from __future__ import annotations

from hpu_runner.models.architectures.llama import Biases, Llama, LlamaConfig
from hpu_runner.models.model_config import Count, Size


class Qwen2Config(LlamaConfig):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: Count = 28  # the first layer that has the window

    @property
    def biases(self) -> Biases:
        return Biases(qkv=True)

    @property
    def has_window(self) -> bool:
        if self.layer_types is None:
            return self.use_sliding_window and self.max_window_layers < self.num_hidden_layers
        return self.use_sliding_window and "sliding_attention" in self.layer_types


class Qwen2(Llama[Qwen2Config]):
    names = ("Qwen2ForCausalLM",)
    config_type = Qwen2Config
