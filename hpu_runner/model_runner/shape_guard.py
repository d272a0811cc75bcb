"""Fit each step to a bucket, and notice a shape that warmup did not compile."""

from __future__ import annotations

import logging

from hpu_runner.errors import DeviceError
from hpu_runner.forward_meta.shapes import Buckets, StepShape

_log = logging.getLogger("hpu_runner")


class ShapeGuard:
    def __init__(self, buckets: Buckets, *, compiles: bool, strict: bool) -> None:
        self.buckets = buckets
        self.warming_up = False
        self._met_new = False
        self._compiles, self._strict = compiles, strict
        self._seen: set[tuple[object, ...]] = set()

    def fit(self, need: StepShape) -> StepShape:
        shape = self.buckets.fit(need)
        if self._compiles:
            self._notice(shape)
        return shape

    def fit_source(self, need: StepShape) -> StepShape:
        return StepShape(*self.fit(need)[:2])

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
        if self._strict and not self.warming_up:
            raise DeviceError(f"warmup missed {shape}, and strict_shapes is on")
        if not self.warming_up:
            _log.warning("warmup missed %s: requests will stall while it compiles", shape)
        self._seen |= keys
        self._met_new = True
