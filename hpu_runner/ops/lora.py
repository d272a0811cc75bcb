"""What back ends know of LoRA: the projections that take updates, and an adapter's factors.

A back end has a few seats, each for one adapter. `ForwardMeta.adapter_seats` says which seat's
adapter each token uses.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops.formats import Weights

NO_SEAT = -1


class LoraLimits(NamedTuple):
    """How many adapters a back end holds at once, and their highest rank."""

    seats: int
    rank: int

    def count_values(self, targets: Iterable[Target]) -> int:
        """The weights in all seats, when they are full."""
        return self.seats * self.rank * sum(len(t.rows) + len(t.columns) for t in targets)


class Target(NamedTuple):
    """A projection that adapters may update, as a part of one of the checkpoint's modules."""

    module: str  # such as model.layers.0.self_attn.qkv_proj
    shape: tuple[int, int]  # the whole module's outputs and inputs
    rows: range
    columns: range


class Factors(NamedTuple):
    """One target's update: it gains scale * x @ a.T @ b.T."""

    a: Weights  # [rank, in]
    b: Weights  # [out, rank]
    scale: float

    def scaled_b(self) -> Floats:
        return self.b.astype(np.float32) * np.float32(self.scale)


Adapter: TypeAlias = Mapping[Target, Factors]  # it leaves the other targets alone
