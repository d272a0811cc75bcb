"""DeepSeek's mixture of experts, which GLM-4.5 has too.

Dense layers come first. The others have shared experts beside routed ones, which are in groups.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import AliasChoices, Field, model_validator

from hpu_runner.models.architectures.experts import check_routing, read_experts
from hpu_runner.models.architectures.llama import Llama, LlamaConfig
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import Count, Positive, Size
from hpu_runner.ops.specs import ExpertGroups, ExpertsSpec, MlpSpec

_JUDGES: dict[str, Literal[1, 2]] = {"group_limited_greedy": 1, "noaux_tc": 2}


class DeepseekMoeConfig(LlamaConfig):
    """The keys of config.json for the experts of DeepSeek and GLM-4.5."""

    first_k_dense_replace: Count = 1
    moe_layer_freq: Literal[1] = 1
    moe_intermediate_size: Size
    n_shared_experts: Count = 1
    n_routed_experts: Size = Field(
        validation_alias=AliasChoices("n_routed_experts", "num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 8
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    # transformers goes by the model_type for these two, so each family allows only its own.
    scoring_func: Literal["softmax", "sigmoid"]
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"]
    num_nextn_predict_layers: Count = Field(
        default=1,
        le=64,
        validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers"),
    )

    @property
    def groups(self) -> ExpertGroups | None:
        if self.topk_method == "greedy" or self.topk_group == self.n_group:
            return None
        return ExpertGroups(self.n_group, self.topk_group, _JUDGES[self.topk_method])

    @model_validator(mode="after")
    def _check_routing(self) -> DeepseekMoeConfig:
        check_routing(self.n_routed_experts, self.num_experts_per_tok, self.hidden_act)
        if groups := self.groups:
            size, rest = divmod(self.n_routed_experts, groups.total)
            if rest or size < groups.judges:
                raise ValueError(
                    f"n_group should split the experts into equal groups of {groups.judges} or more"
                )
            if groups.kept > groups.total or groups.kept * size < self.num_experts_per_tok:
                raise ValueError(
                    "topk_group should be at most n_group, and leave num_experts_per_tok experts"
                )
        return self


Config = TypeVar("Config", bound=DeepseekMoeConfig)


class DeepseekMoe(Llama[Config]):
    """The base of DeepSeek and GLM-4.5: Llama with their experts after the first layers."""

    @property
    def harmless_tensors(self) -> str:  # type: ignore[override]
        """The layers after the last are draft models for speculative decoding."""
        drafts = range(self.num_layers, self.num_layers + self.config.num_nextn_predict_layers)
        return "|".join([Llama.harmless_tensors, *(rf"model\.layers\.{i}\..*" for i in drafts)])

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        return replace(super().describe(folder, general), num_experts=self.config.n_routed_experts)

    def feed_forward(self, name: str, index: int) -> tuple[MlpSpec | None, ExpertsSpec | None]:
        config, count = self.config, self.config.n_routed_experts
        if index < config.first_k_dense_replace:
            return super().feed_forward(name, index)
        bias = None
        if config.topk_method == "noaux_tc":
            bias = self.read.tensor(f"{name}.gate.e_score_correction_bias", count)
        routed = read_experts(
            self.read,
            self.ranks,
            name,
            count=count,
            width=config.moe_intermediate_size,
            hidden=config.hidden_size,
            top_k=config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
            routing_bias=bias,
        )
        shared_width = config.moe_intermediate_size * config.n_shared_experts
        shared = self.mlp(f"{name}.shared_experts", shared_width) if shared_width else None
        return shared, replace(
            routed,
            scoring=config.scoring_func,
            groups=config.groups,
            weight_scale=config.routed_scaling_factor,
        )
