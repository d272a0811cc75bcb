"""Fit each step to a bucket, and notice a shape that warmup did not compile."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hpu_runner.errors import DeviceError
from hpu_runner.forward_meta.shapes import Buckets, ExactSizes, StepShape, Tile

_log = logging.getLogger("hpu_runner")


@dataclass
class ShapeGuard:
    """The buckets, and which of them the device has seen."""

    buckets: Buckets
    compiles: bool
    strict: bool
    causal: bool = True  # no query of this model sees a later key
    warming_up: bool = False
    _seen: set[object] = field(default_factory=set)
    _met_new: bool = False

    def for_warmup(self, buckets: Buckets) -> ShapeGuard:
        """A guard that pads to `buckets`, and whose shapes count as seen here too."""
        return replace(self, buckets=buckets, warming_up=True)

    @property
    def padded(self) -> bool:
        """Whether serving steps must keep to a bucket plan."""
        return not isinstance(self.buckets, ExactSizes)

    @property
    def shared(self) -> Sequence[int]:
        return self.buckets.shared

    @property
    def idle_shared(self) -> Sequence[int]:
        return self.buckets.idle_shared

    def fit(self, need: StepShape) -> StepShape:
        shape = self.buckets.fit(need)
        if self.compiles:
            # Each part's attention compiles on its own; the other ops see the two token counts.
            keys: set[object] = {(shape.prefill_tokens, shape.decode_rows)}
            if shape.decode_rows:
                keys.add(("decode", shape.decode_rows, shape.decode_blocks))
            self._notice(keys, shape)
        return shape

    def cut(
        self, starts: Sequence[int], counts: Sequence[int], tokens: int, *, causal: bool
    ) -> Sequence[Tile]:
        tiles = self.buckets.cut(starts, counts, tokens, causal=causal)
        if self.compiles:
            for tile in tiles:
                self._notice({tile.shape}, tile.shape)
        return tiles

    def fit_outputs(self, rows: int) -> int:
        return self.buckets.fit_outputs(rows)

    def met_new_shape(self) -> bool:
        """Whether a shape came for the first time since this was last asked."""
        met, self._met_new = self._met_new, False
        return met

    def _notice(self, keys: set[object], shape: object) -> None:
        if keys <= self._seen:
            return
        if not self.warming_up:
            if self.strict:
                raise DeviceError(f"warmup missed {shape}, and strict_shapes is on")
            _log.warning("warmup missed %s: requests will stall while it compiles", shape)
        self._seen |= keys
        self._met_new = True
