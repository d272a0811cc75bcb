"""What a card remembers: its recipes and its counts."""

from __future__ import annotations

import ctypes
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, NoReturn

import numpy as np

from hpu_runner.errors import DeviceError
from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.arrays import I32, I64, Array

RECIPE_CACHE_SIZE = 10240  # the vendor's default
_TALLIED = ("launches", "host_syncs", "h2d_copies", "d2h_copies", "cpu_fallbacks")


class RefusedError(Exception):
    """An op's reason for not running. Whoever called the op adds its name."""

    def naming(self, op: str) -> DeviceError:
        return DeviceError(f"the simulated card refuses {op}: {self}")


def refuse(reason: str) -> NoReturn:
    raise RefusedError(reason)


class CacheLayout(NamedTuple):
    """Each of a layer's keys and values is `blocks` blocks, and the last is the pad block."""

    blocks: int
    block_elements: int


class Card:
    """One process's view of a card. Paddle's calls are charged to the card that is in use."""

    in_use: ClassVar[Card]

    def __init__(self) -> None:
        self._tally = plugin.Tally()
        self._recipes: OrderedDict[Hashable, Mapping[str, object]] = OrderedDict()
        self.compiled: Counter[str] = Counter()  # recipes, by op
        self.fell_back: Counter[str] = Counter()  # by kernel
        self.cache_layout: CacheLayout | None = None
        self.use()

    def use(self) -> None:
        if getattr(Card, "in_use", None) is not self:
            Card.in_use = self
            plugin.load().shared.tally = ctypes.pointer(self._tally)

    def counters(self) -> dict[str, int]:
        tallied = {name: getattr(self._tally, name) for name in _TALLIED}
        return {"recipes": self.compiled.total(), **tallied}

    def launch(
        self,
        op: str,
        key: Hashable,
        shapes: Iterable[Sequence[int]],
        frozen: Mapping[str, object],
    ) -> None:
        """Run the recipe for `key` and `shapes`, compiling it first if there is none.

        `frozen` is all else that the graph is built from. A card would silently go on with the
        values of the first call.
        """
        # The vendor's key strings the shapes together with nothing between them.
        key = (op, key, *[size for shape in shapes for size in shape])
        first = self._recipes.get(key)
        if first is None:
            self._recipes[key] = frozen
            self.compiled[op] += 1
            if len(self._recipes) > RECIPE_CACHE_SIZE:
                self._recipes.popitem(last=False)
        elif first == frozen:
            self._recipes.move_to_end(key)
        else:
            name = next(name for name in {**first, **frozen} if first.get(name) != frozen.get(name))
            refuse(
                f"its recipe was compiled for {name} = {first.get(name)}, not {frozen.get(name)}, "
                f"and the cache key cannot tell them apart"
            )
        self._tally.launches += 1
        self._tally.waited = 0

    def check_writes(self, target: Array, rows: Array, row_elements: int) -> None:
        """`rows` of `target`, each of `row_elements`, are written at once: none may come twice."""
        ordered = np.sort(rows, axis=None)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]].astype(I64)
        if not len(repeated):
            return
        layout = self.cache_layout
        if layout and target.size % (layout.blocks * layout.block_elements) == 0:
            ends = np.stack([repeated * row_elements, (repeated + 1) * row_elements - 1])
            outside = ends // layout.block_elements % layout.blocks != layout.blocks - 1
            repeated = repeated[outside.any(axis=0)]
        if len(repeated):
            refuse(f"index {repeated[0]} is written twice, and which write wins is unknown")


def check_addresses(addresses: Sequence[int]) -> None:
    if len(set(addresses)) < len(addresses):
        refuse("two arguments start at one address, and its graph would take them for one")


def check_index(name: str, index: Array, size: int) -> None:
    """The card checks no index, and what it does with a negative one is unknown."""
    if index.dtype not in (I32, I64):
        refuse(f"{name} must be int32 or int64, not {index.dtype}")
    if index.size and not 0 <= index.min() <= index.max() < size:
        wrong = index[(index < 0) | (index >= size)].flat[0]
        refuse(f"{name} holds {wrong}, which is outside 0 to {size - 1}")
