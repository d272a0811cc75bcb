"""Phi-3 and Phi-4: Llama with fused projections, partial rotary, longrope and a sliding window."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpu_runner.models.architectures.llama import Biases, Llama, LlamaConfig
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import Positive, Size
from hpu_runner.models.rotary import RotaryConfig
from hpu_runner.models.tensor_layout import Place, TensorLayout, place_in_fused


class Phi3Config(LlamaConfig):
    """The keys of config.json for Phi-3 and Phi-4."""

    windows = partial_rotary = True

    rms_norm_eps: Positive = 1e-5
    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096

    @property
    def biases(self) -> Biases:
        return Biases()

    def is_sliding(self, index: int) -> bool:
        return True

    def parse_rope(self, given: dict[str, Any], where: str) -> RotaryConfig:
        if (given.get("rope_type") or given.get("type")) in ("su", "yarn"):  # its earlier names
            given = given | {"rope_type": "longrope"}
        return super().parse_rope(given, where)


@dataclass
class FusedLayout(TensorLayout):
    """One tensor holds the query, key and value, and another the gate and up projections."""

    config: Phi3Config

    def place(self, name: str, outputs: int) -> Place:
        gate_up = dict.fromkeys(("gate_proj", "up_proj"), outputs)
        return (
            place_in_fused(name, "qkv_proj", self.config.qkv_sizes)
            or place_in_fused(name, "gate_up_proj", gate_up)
            or Place(name)
        )


class Phi3(Llama[Phi3Config]):
    """Phi-3 and Phi-4, read as a Llama from their fused tensors."""

    names = ("Phi3ForCausalLM",)
    config_type = Phi3Config

    @classmethod
    def tensor_layout(cls, config: Phi3Config, tensors: Mapping[str, Stored]) -> TensorLayout:
        return FusedLayout(config)
