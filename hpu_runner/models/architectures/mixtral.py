"""Mixtral: Mistral with routed experts in place of the MLP."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pydantic import AliasChoices, Field, model_validator

from hpu_runner.models.architectures.experts import check_routing, read_experts
from hpu_runner.models.architectures.llama import Llama
from hpu_runner.models.architectures.mistral import MistralConfig
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import Positive, Size
from hpu_runner.ops.specs import ExpertsSpec, MlpSpec


class MixtralConfig(MistralConfig):
    """The keys of config.json for Mixtral."""

    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Size | None = None
    num_local_experts: Size = Field(
        default=8, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 2

    @model_validator(mode="after")
    def _check_routing(self) -> MixtralConfig:
        check_routing(self.num_local_experts, self.num_experts_per_tok, self.hidden_act)
        return self


class Mixtral(Llama[MixtralConfig]):
    """Mixtral. The chosen experts' weights always add up to one."""

    names = ("MixtralForCausalLM",)
    config_type = MixtralConfig

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        return replace(super().describe(folder, general), num_experts=self.config.num_local_experts)

    def feed_forward(self, name: str, index: int) -> tuple[MlpSpec | None, ExpertsSpec | None]:
        config = self.config
        if f"{name}.gate.weight" not in self.read:  # transformers 5's own name for it
            name = f"model.layers.{index}.block_sparse_moe"
        return None, read_experts(
            self.read,
            self.ranks,
            name,
            count=config.num_local_experts,
            width=config.intermediate_size,
            hidden=config.hidden_size,
            top_k=config.num_experts_per_tok,
            normalize=True,
            projections=("w1", "w3", "w2"),
        )
