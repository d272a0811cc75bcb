"""A pass's metadata on its way to the card, by cache group and by part. n: tokens in a part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta, Part
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Field, Packet
from hpu_runner.ops.hpu.shared import SharedInputs
from hpu_runner.ops.hpu.strips import BlockStrip, block_strips
from hpu_runner.ops.hpu.tiles import Tiles

_T = TypeVar("_T")


class PassInputs:
    """A pass's inputs on the card. Ops ask once for what they need, before the packet is sent."""

    def __init__(
        self,
        meta: ForwardMeta,
        packet: Packet,
        cache: Cache,
        has_source: bool,
        token_ids: Callable[[], Tensor],
    ) -> None:
        self.packet, self.token_ids = packet, token_ids
        self._meta = (meta.positions, meta.token_types)
        self.groups = [
            GroupInputs(meta, group, packet, cache, has_source)
            for group in range(len(meta.cache_slots))
        ]

    @functools.cached_property
    def positions(self) -> Field:
        return self.packet.ints(self._meta[0])

    @functools.cached_property
    def token_types(self) -> Field:
        positions, types = self._meta
        return self.packet.ints(np.zeros_like(positions) if types is None else types)


class GroupInputs:
    """The inputs that depend on one cache group's blocks. An absent part is None."""

    def __init__(
        self, meta: ForwardMeta, group: int, packet: Packet, cache: Cache, has_source: bool
    ) -> None:
        self._packet, self._cache, self._slots = packet, cache, meta.cache_slots[group]
        self.prefill, self.decode = (
            PartInputs(part, meta, group, at, packet, cache, has_source)
            if part.num_tokens
            else None
            for part, at in ((meta.prefill, 0), (meta.decode, meta.prefill.num_tokens))
        )

    @functools.cached_property
    def write_index(self) -> Field:
        return self._packet.ints(self._cache.slot_index(self._slots))


class PartInputs:
    """The inputs of the prefill or the decode part, whose first token is `at`, for one group."""

    def __init__(
        self,
        part: Part,
        meta: ForwardMeta,
        group: int,
        at: int,
        packet: Packet,
        cache: Cache,
        has_source: bool,
    ) -> None:
        self.tokens = slice(at, at + part.num_tokens)
        self.size, self.is_prefill = part.num_tokens, part is meta.prefill
        self._part, self._packet, self._cache = part, packet, cache
        self._has_source = has_source or bool(np.count_nonzero(part.source_lens))
        self._view, self._positions = part.blocks[group], meta.positions[self.tokens]
        self._slots = meta.cache_slots[group, self.tokens]
        self._adapted = meta.adapter_seats is not None  # attention's results have another width
        self._memo: dict[Hashable, Any] = {}
        self.positions = packet.ints(self._positions)

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What the first layer makes, the others reuse."""
        if key not in self._memo:
            self._memo[key] = make()
        return cast("_T", self._memo[key])

    # For attention under a mask.

    @property
    def is_one_fresh_prompt(self) -> bool:
        """Whether token i attends to the part's own tokens up to i, and to nothing else."""
        context = self._part.context_lens
        return self.is_prefill and len(context) == 1 and not (context[0] or self._has_source)

    @functools.cached_property
    def write_index(self) -> Field:
        return self._packet.ints(self._cache.slot_index(self._slots))

    @functools.cached_property
    def tiles(self) -> Tiles:
        # Warmup gives a prefill part tiles to compile. It never fills a decode part's second strip.
        join = ("join", self.size, self._adapted)
        rehearse = not self.is_prefill and self._packet.device.first_time(join)
        return Tiles(
            self._part, self._view, self._positions, self._packet, self._cache,
            has_source=self._has_source, rehearse=rehearse,
        )  # fmt: skip

    # For the decode op. A row at position L is rotated by L, written at L, and sees L + 1 slots.

    @functools.cached_property
    def write_at(self) -> tuple[Field, Field]:
        """[n] each: the block, and the slot in it."""
        blocks, offsets = np.divmod(self._slots, self._cache.block_size)
        return self._packet.ints(blocks), self._packet.ints(offsets)

    def block_strips(self, window: int | None, *, sharing: bool = False) -> list[BlockStrip]:
        """With `sharing`, the rows of `shared` have no entries here."""

        def make() -> list[BlockStrip]:
            part, view = self._part, self._view
            if sharing and part.sharing:
                part = part.sharing.rest
                view = part.blocks[0]
            return block_strips(part, view, self._packet, self._cache, self._has_source, window)

        return self.once(("strips", window, sharing), make)

    @functools.cached_property
    def shared(self) -> list[SharedInputs]:
        tiles = self._part.sharing.tiles if self._part.sharing else ()
        return [SharedInputs(tile, self.size, self._packet, self._cache) for tile in tiles]
