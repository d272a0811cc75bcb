"""LoRA on the CPU: packed projections add each row's update to their sums, before they activate."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.formats import count_bytes
from hpu_runner.ops.lora import Adapter, LoraLimits, Target
from hpu_runner.ops.specs import Projection

_NO_TOKENS, _NO_FACTOR = np.empty(0, np.int32), np.empty(0, np.float32)


class Seats:
    """The updates of all projections that are targets."""

    def __init__(self, options: BackendOptions) -> None:
        self._dtype, self._limits = options.dtype, options.lora or LoraLimits(0, 0)
        self._seating = _native.Seating()
        self._places: dict[Target, tuple[_native.LowRankUpdate, int]] = {}  # and which part of it

    @property
    def most_bytes(self) -> int:
        """What full seats take. An empty one takes nothing yet."""
        return count_bytes(self._limits.count_values(self._places), self._dtype)

    def attach(self, linear: _native.Linear, parts: Sequence[Projection]) -> None:
        """Let adapters update those of a packed projection's parts that are targets."""
        targets = {part.lora: at for at, part in enumerate(parts) if part.lora}
        if targets:
            widths = [part.shape[0] for part in parts]
            update = _native.LowRankUpdate(
                linear, self._seating, widths, self._limits.seats, self._dtype == "bfloat16"
            )
            self._places |= {target: (update, at) for target, at in targets.items()}

    def put(self, seat: int, adapter: Adapter) -> None:
        for target, (update, part) in self._places.items():
            if factors := adapter.get(target):
                a, b = factors.a.astype(np.float32), factors.scaled_b().T
                update.put(seat, part, np.ascontiguousarray(a), np.ascontiguousarray(b))
            else:
                update.put(seat, part, _NO_FACTOR, _NO_FACTOR)

    def assign(self, seats: Ints | None) -> None:
        """The seat of each token of the step."""
        self._seating.assign(_NO_TOKENS if seats is None else seats)

    def close(self) -> None:
        """Let go of the projections, so that their weights can be freed."""
        self._places.clear()
