"""ERNIE 4.5 MoE: dense layers first, then shared experts beside routed ones with a routing bias."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import AliasChoices, Field, model_validator

from hpu_runner.models.architectures.ernie4_5 import Ernie, ErnieConfig
from hpu_runner.models.architectures.experts import check_routing, read_experts
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import Count, Size
from hpu_runner.ops.specs import ExpertsSpec, MlpSpec
from hpu_runner.validation import Float, Int


class ErnieMoeConfig(ErnieConfig):
    """The keys of config.json for ERNIE 4.5 with experts."""

    head_dim: Size | None = None
    moe_num_experts: Size = Field(validation_alias=AliasChoices("moe_num_experts", "num_experts"))
    moe_k: Size = Field(default=6, validation_alias=AliasChoices("moe_k", "num_experts_per_tok"))
    moe_intermediate_size: Size
    moe_num_shared_experts: Count = 2
    moe_layer_start_index: Count = 1
    moe_layer_end_index: Int = -1
    moe_layer_interval: Size = 1
    moe_use_aux_free: bool = True  # whether the files must have a routing bias
    moe_gate_act: Literal["softmax"] = "softmax"
    # A floor under the chosen experts' total weight. The ops have none, so it must not matter.
    moe_norm_min: Float = Field(default=1e-12, le=1e-9)

    def has_experts(self, index: int) -> bool:
        last = (
            self.num_hidden_layers if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        )
        in_range = self.moe_layer_start_index <= index <= last
        return in_range and (index + 1) % self.moe_layer_interval == 0

    @model_validator(mode="after")
    def _check_routing(self) -> ErnieMoeConfig:
        check_routing(self.moe_num_experts, self.moe_k, self.hidden_act)
        return self


class ErnieMoe(Ernie[ErnieMoeConfig]):
    """ERNIE 4.5 with experts. Its config says which layers have them."""

    names = ("Ernie4_5_MoeForCausalLM",)
    config_type = ErnieMoeConfig

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        return replace(super().describe(folder, general), num_experts=self.config.moe_num_experts)

    def feed_forward(self, name: str, index: int) -> tuple[MlpSpec | None, ExpertsSpec | None]:
        config = self.config
        if not config.has_experts(index):
            return super().feed_forward(name, index)
        bias = f"{name}.gate.moe_statics.e_score_correction_bias"  # transformers' own name for it
        if bias not in self.read:
            bias = f"{name}.moe_statics.e_score_correction_bias"
        is_biased = config.moe_use_aux_free or bias in self.read
        shared_width = config.moe_intermediate_size * config.moe_num_shared_experts
        shared = self.mlp(f"{name}.shared_experts", shared_width) if shared_width else None
        return shared, read_experts(
            self.read,
            self.ranks,
            name,
            count=config.moe_num_experts,
            width=config.moe_intermediate_size,
            hidden=config.hidden_size,
            top_k=config.moe_k,
            normalize=True,
            routing_bias=self.read.tensor(bias, 1, config.moe_num_experts)[0]
            if is_biased
            else None,
        )
