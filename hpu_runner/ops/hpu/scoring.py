"""How composed attention turns products into scores. No fused op has a place for a cap or a sink.

Nq: query heads. D: head size.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.specs import AttendSpec


def needs_composing(spec: AttendSpec) -> bool:
    """Whether the vendor's attention ops cannot serve it, whatever the mask."""
    tables = (spec.position_bias, spec.sinks)
    return bool(spec.soft_cap or spec.latent_dim) or any(table is not None for table in tables)


class Scoring:
    """An op's settings, on the card. `scale` is what its queries still lack."""

    def __init__(self, device: Device, spec: AttendSpec, scale: float) -> None:
        # Models with a position bias do not scale their scores, which grow too large for bfloat16.
        self.is_wide = spec.position_bias is not None
        self._scale, self._cap, self._latent_dim = scale, spec.soft_cap, spec.latent_dim
        self.sinks = None if spec.sinks is None else device.weight(spec.sinks[None])  # [1, Nq]
        # Ops that agree in this run the same recipes.
        self.kind = (scale, spec.soft_cap, spec.latent_dim, spec.sinks is None, self.is_wide)

    def scaled(self, queries: Tensor) -> Tensor:
        """A new tensor, since a view's offset would be part of the recipe that transposes it."""
        queries = queries.cast("float32") if self.is_wide else queries
        return paddle.scale(queries, self._scale / (self._cap or 1))

    def scores(self, scaled: Tensor, keys: Tensor) -> Tensor:
        """[lanes, queries, D], [lanes, keys, D] -> [lanes, queries, keys]"""
        scores = paddle.matmul(scaled, keys, transpose_y=True)
        return paddle.scale(paddle.tanh(scores), self._cap) if self._cap else scores

    def values_of(self, mixed: Tensor) -> Tensor:
        """[tokens, Nq, D] -> [tokens, Nq * D or L]. Latents are mixed whole, and cut only now."""
        if self._latent_dim:
            mixed = mixed[:, :, : self._latent_dim].contiguous()
        return mixed.reshape([mixed.shape[0], -1])
