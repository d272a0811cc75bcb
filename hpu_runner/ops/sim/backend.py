"""The `hpu` back end, unchanged, on a simulated card of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import paddle

from hpu_runner.errors import ConfigError
from hpu_runner.ops import cache_layout, specs
from hpu_runner.ops.contract import Backend, BackendOptions, RowOp
from hpu_runner.ops.hpu.backend import HpuBackend
from hpu_runner.ops.hpu.workspace import no_workspace
from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.card import CacheExtent, Card
from hpu_runner.ops.sim.vendor import Vendor


class SimBackend(HpuBackend):
    """A simulated Gaudi. Each starts with no recipes and no counts, but all share the memory."""

    def __init__(self, options: BackendOptions, card: Card | None = None) -> None:
        self.card = card or Card()
        self.card.module = _take_module(options.device_id)
        vendor = Vendor(self.card)
        super().__init__(options, vendor.place, vendor)
        self._model_index = 0  # among the models on its card

    def _another(self, options: BackendOptions) -> HpuBackend:
        other = SimBackend(options, self.card)
        other._model_index = 1
        return other

    def experts(self, spec: specs.ExpertsSpec) -> RowOp:
        self._device.vendor.num_experts = len(spec.router)
        return super().experts(spec)

    def allocate_cache(self, layout: cache_layout.CacheLayout, num_blocks: int) -> None:
        group = layout.groups[0]
        block = self.options.limits.block_size * group.num_kv_heads * group.key_dim
        self.card.cache_extents[self._model_index] = CacheExtent(num_blocks + 1, block)
        super().allocate_cache(layout, num_blocks)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """A dry card has no results to look at, but knows what it skipped."""
        with nullcontext() if self.card.dry else super().warming_up():
            yield
        if self.card.dry and self.counters()["failed_launches"] and self.card.skipped:
            raise no_workspace(next(iter(self.card.skipped)))

    def counters(self) -> dict[str, Any]:
        card = self.card
        return {
            **card.counters(),
            "failed_launches": card.skipped.total() + card.gave_nan.total(),
            "attention_scores": card.attention_scores,
            "estimated_seconds": float(card.times().elapsed[0]),
        }


def _take_module(device_id: int) -> int:
    """Ranks beyond the eighth are as on another machine."""
    module, present = device_id % plugin.CARDS, plugin.modules()
    if module not in present:
        raise ConfigError(f"card {module} is needed, but the simulated cards are {present}")
    if module >= len(present):
        raise ConfigError(f"Paddle cannot name card {module} when it sees only {len(present)}")
    if module:
        paddle.set_device(f"{plugin.DEVICE_TYPE}:{module}")  # a process holds one card
    return module


def _on_own_card(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: SimBackend, *arguments: Any, **named: Any) -> Any:
        self.card.use()
        return method(self, *arguments, **named)

    return call


# Paddle's kernels do not know who calls them, so each method of the contract first says whose
# turn it is. A step starts with `upload`, which keeps two back ends in one process apart.
for _name in dir(Backend):
    if not _name.startswith("_") and callable(getattr(Backend, _name)):
        setattr(SimBackend, _name, _on_own_card(getattr(SimBackend, _name)))
