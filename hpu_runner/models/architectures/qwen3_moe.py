"""Qwen3-MoE: Qwen3 with routed experts in place of the MLP."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from pydantic import AliasChoices, Field, model_validator

from hpu_runner.models.architectures.experts import check_routing, read_experts
from hpu_runner.models.architectures.llama import Llama
from hpu_runner.models.architectures.qwen3 import Qwen3Config
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.model_config import Count, Size
from hpu_runner.ops.specs import ExpertsSpec, MlpSpec


class Qwen3MoeConfig(Qwen3Config):
    """The keys of config.json for Qwen3 with experts."""

    head_dim: Size | None = None
    num_experts: Size = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: tuple[Count, ...] = ()

    def is_sliding(self, index: int) -> bool:
        return self.use_sliding_window

    @model_validator(mode="after")
    def _check_routing(self) -> Qwen3MoeConfig:
        check_routing(self.num_experts, self.num_experts_per_tok, self.hidden_act)
        return self


class Qwen3Moe(Llama[Qwen3MoeConfig]):
    """Qwen3 with experts. Its config may leave some layers dense."""

    names = ("Qwen3MoeForCausalLM",)
    config_type = Qwen3MoeConfig
    norms_heads = True

    def describe(self, folder: Path, general: ModelInfo) -> ModelInfo:
        return replace(super().describe(folder, general), num_experts=self.config.num_experts)

    def feed_forward(self, name: str, index: int) -> tuple[MlpSpec | None, ExpertsSpec | None]:
        config = self.config
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(name, index)
        return None, read_experts(
            self.read,
            self.ranks,
            name,
            count=config.num_experts,
            width=config.moe_intermediate_size,
            hidden=config.hidden_size,
            top_k=config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
        )
