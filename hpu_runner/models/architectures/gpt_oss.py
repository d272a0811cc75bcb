"""gpt-oss: attention with sinks, a window in every other layer, and experts with a clamped gate."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, model_validator

from hpu_runner.models.architectures.experts import check_routing, split_experts
from hpu_runner.models.architectures.llama import Llama, LlamaConfig
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import Positive, Size
from hpu_runner.ops.specs import AttentionSpec, ClampedGate, ExpertsSpec, MlpSpec, Projection

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(LlamaConfig):
    """The keys of config.json for gpt-oss."""

    windows = True

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    attention_bias: bool = True
    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 131072
    rope_theta: Positive = 150_000.0
    rope_parameters: dict[str, Any] | None = _YARN
    sliding_window: Size | None = 128
    num_local_experts: Size = Field(
        default=128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 4
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    def is_sliding(self, index: int) -> bool:
        return super().is_sliding(index) if self.layer_types else index % 2 == 0

    @model_validator(mode="after")
    def _check_routing(self) -> GptOssConfig:
        check_routing(self.num_local_experts, self.num_experts_per_tok, self.hidden_act)
        return self


class GptOss(Llama[GptOssConfig]):
    """gpt-oss. Every layer has experts, and they and their router have biases."""

    names = ("GptOssForCausalLM",)
    config_type = GptOssConfig

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        return replace(super().describe(folder, general), num_experts=self.config.num_local_experts)

    def attention(self, name: str, index: int) -> AttentionSpec:
        first, count = self.heads.rows.start // self.config.head_size, self.heads.count
        sinks = self.read.tensor(
            f"{name}.sinks", self.config.num_attention_heads, part=(slice(first, first + count),)
        )
        return replace(super().attention(name, index), sinks=sinks)

    def feed_forward(self, name: str, index: int) -> tuple[MlpSpec | None, ExpertsSpec | None]:
        config, count = self.config, self.config.num_local_experts
        held, units = split_experts(self.ranks, count, config.intermediate_size)
        return None, ExpertsSpec(
            router=self.read.floats(f"{name}.router.weight", count, config.hidden_size),
            logit_bias=self.read.tensor(f"{name}.router.bias", count),
            top_k=config.num_experts_per_tok,
            normalize=True,  # which makes it a softmax over the chosen
            experts=[self.expert(f"{name}.experts", at, units) for at in held],
            first_expert=held.start,
        )

    def expert(self, name: str, index: int, units: slice) -> MlpSpec:
        """Experts are stacked as [E, in, out], and each gate comes just before what it gates."""
        config, tensor = self.config, self.read.tensor
        count, hidden, width = (
            config.num_local_experts,
            config.hidden_size,
            config.intermediate_size,
        )

        matrix = partial(self.read.matrix, transposed=True, expert=(index, count))

        def alternate(offset: int) -> Projection:
            own = slice(2 * units.start + offset, 2 * units.stop, 2)
            return replace(
                matrix(f"{name}.gate_up_proj", 2 * width, hidden, rows=own),
                bias=tensor(f"{name}.gate_up_proj_bias", count, 2 * width, part=(index, own)),
            )

        down = matrix(f"{name}.down_proj", hidden, width, columns=units)
        # Of the ranks that share an expert, one adds its bias.
        bias = (
            None if units.start else tensor(f"{name}.down_proj_bias", count, hidden, part=(index,))
        )
        return MlpSpec(
            gate=alternate(0),
            up=alternate(1),
            down=replace(down, bias=bias),
            clamp=ClampedGate(config.swiglu_limit, config.swiglu_alpha),
        )
