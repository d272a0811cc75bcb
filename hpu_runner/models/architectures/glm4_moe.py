"""GLM-4.5: DeepSeek-V3's experts, and Llama's attention with half of each head rotated."""

from __future__ import annotations

from typing import Literal

from hpu_runner.models.architectures.deepseek_moe import DeepseekMoe, DeepseekMoeConfig
from hpu_runner.models.architectures.llama import Biases
from hpu_runner.models.model_config import Positive, Size


class Glm4MoeConfig(DeepseekMoeConfig):
    """The keys of config.json for GLM-4.5."""

    partial_rotary = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: Positive = 0.5
    use_qk_norm: bool = False
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias)


class Glm4Moe(DeepseekMoe[Glm4MoeConfig]):
    """GLM-4.5, whose config says whether queries and keys are normed."""

    names = ("Glm4MoeForCausalLM",)
    config_type = Glm4MoeConfig

    @property
    def norms_heads(self) -> bool:  # type: ignore[override]
        return self.config.use_qk_norm
