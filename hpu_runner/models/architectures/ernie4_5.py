"""ERNIE 4.5: Llama with rotary pairs side by side, and one switch for every bias."""

from __future__ import annotations

from hpu_runner.models.architectures.llama import Biases, Llama, LlamaConfig
from hpu_runner.models.model_config import Positive, Size


class ErnieConfig(LlamaConfig):
    head_dim: Size | None = 128
    rms_norm_eps: Positive = 1e-5
    use_bias: bool = False
    tie_word_embeddings: bool = True
    max_position_embeddings: Size = 131072
    rope_theta: Positive = 500_000.0

    @property
    def biases(self) -> Biases:
        return Biases(self.use_bias, self.use_bias, self.use_bias)


class Ernie(Llama[ErnieConfig]):
    names = ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM")
    config_type = ErnieConfig
    interleaved_rotary = True
