"""Which of a model's projections adapters can update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hpu_runner.errors import ConfigError
from hpu_runner.models.architectures.base import Architecture, DecoderOnly
from hpu_runner.ops.lora import Target
from hpu_runner.ops.specs import AttentionSpec, LatentAttentionSpec, MlpSpec, Projection


def find_targets(rehearsal: Architecture[Any]) -> list[Target]:
    """Those of each block's attention and MLP. Routed experts have none."""
    if not isinstance(rehearsal, DecoderOnly):
        raise ConfigError(f"LoRA is implemented for decoder-only models, not {rehearsal.names[0]}")
    rehearsal.read.is_target = lambda _: True
    return [
        projection.lora
        for index in range(rehearsal.num_layers)
        for spec in vars(rehearsal.block(index)).values()
        for projection in _projections(spec)
        if projection and projection.lora
    ]


def _projections(spec: object) -> Sequence[Projection | None]:
    match spec:
        case AttentionSpec(key_value=own) if own:
            return spec.query, own.key, own.value, spec.output
        case LatentAttentionSpec():  # the others are split by head, or absorbed
            return spec.query_down, spec.output
        case MlpSpec():
            return spec.gate, spec.up, spec.down
    return ()
