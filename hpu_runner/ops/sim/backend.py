"""The `hpu` back end, unchanged, on a simulated card of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.hpu.backend import HpuBackend
from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.card import CacheLayout, Card
from hpu_runner.ops.sim.vendor import Vendor
from hpu_runner.ops.specs import CacheShape


class SimBackend(HpuBackend):
    """Each starts with no recipes and no counts, as in a new process. Memory is shared."""

    def __init__(self, options: BackendOptions) -> None:
        self.card = Card()
        memory = plugin.load().shared.memory_total = plugin.memory_size()
        vendor = Vendor(self.card)
        super().__init__(options, vendor.place, vendor, memory)

    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> None:
        block = self.options.limits.block_size * shape.num_kv_heads * shape.head_dim
        self.card.cache_layout = CacheLayout(num_blocks + 1, block)
        super().allocate_cache(shape, num_blocks)

    def counters(self) -> dict[str, int]:
        return self.card.counters()


def _on_own_card(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: SimBackend, *arguments: Any, **named: Any) -> Any:
        self.card.use()
        return method(self, *arguments, **named)

    return call


# Paddle's kernels do not know who calls them, so each method of the contract first says whose
# turn it is. A step starts with `upload`, which keeps two back ends in one process apart.
for _name in vars(Backend):
    if not _name.startswith("_") and callable(getattr(Backend, _name)):
        setattr(SimBackend, _name, _on_own_card(getattr(SimBackend, _name)))
