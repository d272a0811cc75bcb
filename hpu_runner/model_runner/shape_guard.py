"""Fit each step to a bucket, and notice a shape that warmup did not compile."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace

from hpu_runner.errors import DeviceError
from hpu_runner.forward_meta.shapes import Buckets, StepShape

_log = logging.getLogger("hpu_runner")


@dataclass
class ShapeGuard:
    """The buckets, and which of them the device has seen."""

    buckets: Buckets
    compiles: bool
    strict: bool
    warming_up: bool = False
    _seen: set[tuple[object, ...]] = field(default_factory=set)
    _met_new: bool = False

    def for_warmup(self, buckets: Buckets) -> ShapeGuard:
        """A guard that pads to `buckets`, and whose shapes count as seen here too."""
        return replace(self, buckets=buckets, warming_up=True)

    def fit(self, need: StepShape) -> StepShape:
        shape = self.buckets.fit(need)
        if self.compiles:
            self._notice(shape)
        return shape

    def fit_outputs(self, rows: int) -> int:
        return self.buckets.fit_outputs(rows)

    def met_new_shape(self) -> bool:
        """Whether a shape came for the first time since this was last asked."""
        met, self._met_new = self._met_new, False
        return met

    def _notice(self, shape: StepShape) -> None:
        # Each part's attention compiles on its own; the other ops see the two token counts.
        keys = {
            ("prefill", *shape[:2]),
            ("decode", *shape[2:]),
            ("tokens", shape.prefill_tokens, shape.decode_rows),
        } - {("prefill", 0, 0), ("decode", 0, 0)}
        if keys <= self._seen:
            return
        if not self.warming_up:
            if self.strict:
                raise DeviceError(f"warmup missed {shape}, and strict_shapes is on")
            _log.warning("warmup missed %s: requests will stall while it compiles", shape)
        self._seen |= keys
        self._met_new = True
