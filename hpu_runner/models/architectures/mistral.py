"""Mistral: Llama with a sliding window."""

from __future__ import annotations

from hpu_runner.models.architectures.llama import Biases, Llama, LlamaConfig
from hpu_runner.models.model_config import Size


class MistralConfig(LlamaConfig):
    """The keys of config.json for Mistral."""

    windows = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    @property
    def biases(self) -> Biases:
        return Biases()


class Mistral(Llama[MistralConfig]):
    """Mistral and Ministral. Their config holds all that differs from Llama."""

    names = ("MistralForCausalLM", "MinistralForCausalLM")
    config_type = MistralConfig
