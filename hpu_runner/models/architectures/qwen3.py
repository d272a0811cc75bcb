"""Qwen3: Llama with an RMS norm on each head's query and key."""

from __future__ import annotations

from hpu_runner.models.architectures.llama import Biases, Llama
from hpu_runner.models.architectures.qwen2 import Qwen2Config
from hpu_runner.models.model_config import Size


class Qwen3Config(Qwen2Config):
    """The keys of config.json for Qwen3."""

    head_dim: Size | None = 128

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, output=self.attention_bias)


class Qwen3(Llama[Qwen3Config]):
    """Qwen3, the dense one."""

    names = ("Qwen3ForCausalLM",)
    config_type = Qwen3Config
    norms_heads = True
