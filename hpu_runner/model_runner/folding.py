"""Speeds up a dry run: blocks that are alike ask the same of the card, so most need not run.

In each pass the first block of a kind runs, as it makes what the others share, such as masks.
The second is recorded, and the card repeats that for the rest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.blocks import Block, BlockSpec, Hidden
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.specs import CacheMaxima, Fp8
from hpu_runner.ops.weightless import Weightless

if TYPE_CHECKING:
    from paddle import Tensor


def fold(blocks: Sequence[Block], specs: Iterable[BlockSpec], card: Card) -> list[Block]:
    kinds: dict[Hashable, _Kind] = {}
    return [
        kinds.setdefault(_outline(spec), _Kind(card)).folded(block)
        for block, spec in zip(blocks, specs, strict=True)
    ]


class _Kind:
    """Blocks whose specs differ in nothing but their values and their place in the cache."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._meta: ForwardMeta | None = None  # of the pass that is running
        self._repeat: Callable[[], None] | None = None

    def folded(self, block: Block) -> Block:
        def run(x: Tensor, residual: Tensor | None, meta: ForwardMeta) -> Hidden:
            if meta is not self._meta:
                self._meta, self._repeat = meta, None
                return block(x, residual, meta)
            if self._repeat is None:
                hidden, self._repeat = self._card.record(lambda: block(x, residual, meta))
                return hidden
            self._repeat()
            return x, residual

        return run


def _outline(value: object) -> Hashable:
    if isinstance(value, Weightless | np.ndarray):
        return value.shape, value.dtype
    if isinstance(value, Fp8 | CacheMaxima):  # scales are tensors, which no recipe depends on
        return type(value).__name__
    if isinstance(value, list | tuple):
        return tuple(map(_outline, value))
    if dataclasses.is_dataclass(value):
        parts = [part for name, part in vars(value).items() if name != "cache_layer"]
        return type(value).__name__, _outline(parts)
    return value
