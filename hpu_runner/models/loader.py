"""From a checked checkpoint to a model on a back end."""

from __future__ import annotations

from hpu_runner.models.base import Model
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.fp8_plan import plan_fp8
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.groups import Ranks


def load_model(
    checkpoint: Checkpoint, backend: Backend, ranks: Ranks, *, table_per_group: bool = False
) -> Model:
    """Pack this rank's weights, a block at a time, letting go of each block's file pages."""
    max_len = backend.options.limits.max_model_len
    specs = checkpoint.specs(ranks, max_len)
    specs.layout = checkpoint.cache_layout(ranks, max_len, table_per_group=table_per_group)
    if backend.options.lora:
        specs.read.is_target = set(checkpoint.lora_targets(ranks)).__contains__
    specs.edit_block = plan_fp8(checkpoint, ranks, backend).apply
    return specs.build(backend)
