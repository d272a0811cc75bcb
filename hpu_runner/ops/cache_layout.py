"""What the KV cache holds, on one rank: groups of layers, over one space of block ids.

A request has a block table for each group, and a block belongs to one group at a time. A block is
a run of pages of one size, and layer i of the group that holds it has page i. So every block costs
the same, and copying, filling or exporting one needs no word of its group.

For an engine that knows one table a request, the groups share each block instead: it has a page for
every layer of the model, and a group uses only those of its own layers.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from hpu_runner.errors import ConfigError
from hpu_runner.ops.formats import count_bytes

_MOST_GROUPS = 8  # each costs the host a block list in every step


class CacheNeed(Enum):
    """What a layout may ask of a back end, beyond groups of one shape that keep every position."""

    MIXED_WIDTHS = "groups that differ in their KV heads or head size"
    UNEQUAL_WIDTHS = "keys and values of different widths"
    OWN_DTYPE = "a dtype other than the model's"
    WINDOW = "a sliding window"
    LATENT = "latents in place of keys and values"


@dataclass(frozen=True)
class CacheGroup:
    """Layers that cache the same kind of keys and values, for the same positions."""

    num_layers: int
    num_kv_heads: int
    key_dim: int  # of one head
    value_dim: int  # 0: the keys are latents, which hold the values too
    dtype: str | None = None  # None: the back end's own
    window: int | None = None  # how many of its last positions a request keeps; None: all

    def page_bytes(self, block_size: int, dtype: str) -> int:
        """One layer's part of a block. `dtype` is the back end's."""
        values = block_size * self.num_kv_heads * (self.key_dim + self.value_dim)
        return count_bytes(values, self.dtype or dtype)


@dataclass(frozen=True)
class CacheLayout:
    """A model's cache groups. An attention op names one by its index, and a layer within it."""

    groups: tuple[CacheGroup, ...]
    # Each of the model's layers' group, and its layer in that. Empty: layer i is (0, i).
    places: tuple[tuple[int, int], ...] = ()

    @classmethod
    def uniform(cls, num_layers: int, num_kv_heads: int, head_dim: int) -> CacheLayout:
        """One group, whose keys and values are alike."""
        return cls((CacheGroup(num_layers, num_kv_heads, head_dim, head_dim),))

    @classmethod
    def latent(cls, num_layers: int, width: int) -> CacheLayout:
        """One group, with one vector a position for all heads."""
        return cls((CacheGroup(num_layers, 1, width, 0),))

    def with_windows(
        self, windows: Sequence[int | None], max_len: int, *, table_per_group: bool
    ) -> CacheLayout:
        """This layout's one group, split by its layers' windows. Layers without one come first."""
        spans = [min(window or max_len, max_len) for window in windows]
        if all(span == max_len for span in spans):
            return self
        (whole,) = self.groups
        kinds = {
            span: [layer for layer, its in enumerate(spans) if its == span]
            for span in sorted(set(spans), reverse=True)
        }
        size = _group_size(kinds) if table_per_group else len(spans)
        groups: list[CacheGroup] = []
        places = {}
        for span, layers in kinds.items():
            for first in range(0, len(layers), size):
                for page, layer in enumerate(layers[first : first + size]):
                    places[layer] = (len(groups), page if table_per_group else layer)
                window = span if span < max_len else None
                groups.append(replace(whole, num_layers=size, window=window))
        return CacheLayout(tuple(groups), tuple(places[layer] for layer in range(len(spans))))

    @property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(group.window for group in self.groups)

    @property
    def num_pages(self) -> int:
        """The pages in a block."""
        return max(group.num_layers for group in self.groups)

    def block_bytes(self, block_size: int, dtype: str) -> int:
        """The least memory that a block can take."""
        return self.num_pages * max(group.page_bytes(block_size, dtype) for group in self.groups)

    def require_served(self, backend: str, dtype: str, served: Collection[CacheNeed] = ()) -> None:
        """Refuse this layout if it needs more than the back end of that name serves."""
        groups = self.groups
        shapes = {(g.num_kv_heads, g.key_dim, g.value_dim) for g in groups}
        needs = {
            CacheNeed.MIXED_WIDTHS: len(shapes) > 1,
            CacheNeed.UNEQUAL_WIDTHS: any(g.value_dim not in (0, g.key_dim) for g in groups),
            CacheNeed.LATENT: any(g.value_dim == 0 for g in groups),
            CacheNeed.OWN_DTYPE: any(g.dtype not in (None, dtype) for g in groups),
            CacheNeed.WINDOW: any(g.window is not None for g in groups),
        }
        if lacking := [need.value for need in needs if needs[need] and need not in served]:
            raise ConfigError(
                f"the {backend} back end cannot serve a KV cache with {' or '.join(lacking)}"
            )


def _group_size(kinds: dict[int, list[int]]) -> int:
    """The layers in a group with which a request of full length takes the least memory.

    `kinds` has the layers by how many positions they keep. A kind's last group may have pages to
    spare, and those cost less in a short window than over the whole context.
    """

    def cost(size: int) -> tuple[int, int, int]:
        groups = {span: -(-len(layers) // size) for span, layers in kinds.items()}
        pages = sum(span * count * size for span, count in groups.items())
        return max(sum(groups.values()), _MOST_GROUPS), pages, -size

    return min(range(1, max(map(len, kinds.values())) + 1), key=cost)
