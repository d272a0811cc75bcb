"""Pack the query, key and value weights for the vendor's fused ops.

Those ops leave their attributes out of the recipe cache's key, so a second model of the same
sizes would silently run the first one's graph. Hence every model passes the same attributes, and
whatever differs is folded into its weights.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import ml_dtypes
import numpy as np
from paddle import Tensor

from hpu_runner.errors import ConfigError
from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.device import Array, Device, bfloat16
from hpu_runner.ops.hpu.scoring import needs_composing
from hpu_runner.ops.specs import AttentionSpec, KeyValueSpec, Rotary, Span

TRANSPOSE, NEOX_STYLE, EPSILON = False, True, 1e-6

# By id of the vendor's module, which owns the recipes: that module, and each key's head layout.
_layouts: dict[int, tuple[Any, dict[Hashable, str]]] = {}


class PackedQkv:
    """One weight for queries, keys and values, with its norms. `query_gain` scales the queries."""

    def __init__(
        self, device: Device, spec: AttentionSpec, key_value: KeyValueSpec, query_gain: float
    ) -> None:
        # Reordering a head's values in both queries and keys leaves their product as it was.
        rotary = spec.rotary
        order = pair_order(rotary) if rotary and (rotary.interleaved or rotary.unrotated) else None

        self.query_norm: Tensor | None = None
        self.key_norm: Tensor | None = None
        gains = [query_gain, 1.0, 1.0]
        if spec.query_norm and key_value.key_norm:
            self.query_norm = device.put(_folded(spec.query_norm.weight, order, query_gain))
            self.key_norm = device.put(_folded(key_value.key_norm.weight, order, 1.0))
            # Norming c * x with c * c * eps is norming x with eps.
            gains[:2] = [math.sqrt(EPSILON / max(spec.query_norm.eps, 1e-30))] * 2

        projections = (spec.query, key_value.key, key_value.value)
        self._folds = list(zip((order, order, None), gains, strict=True))
        weights = [self.fold(at, p.widened()) for at, p in enumerate(projections)]
        self.scales: fp8.Scales = (None, None)
        if spec.query.fp8:
            joined = np.concatenate(weights).view(ml_dtypes.bfloat16)
            self.weight, self.scales = fp8.matrix(device, spec.query, joined)
        else:
            self.weight = device.put(np.concatenate(weights).T)
        self.bias: Tensor | None = None
        if any(p.bias is not None for p in projections):
            biases = [
                self.fold(at, np.zeros(p.shape[0]) if p.bias is None else p.bias)
                for at, p in enumerate(projections)
            ]
            self.bias = device.put(np.concatenate(biases))

    def fold(self, part: int, values: Array) -> Array:
        """Rows of the query (0), key (1) or value (2) projection, as they are packed."""
        return _folded(values, *self._folds[part])

    def claim_recipes(self, device: Device, spec: AttentionSpec, outputs: int) -> None:
        """Refuse what the recipes' keys would confuse. `outputs` is the decode op's width."""
        (hidden, width), size = self.weight.shape, spec.head_dim
        variant = (hidden, self.bias is None, self.key_norm is None)
        grouped = spec.num_heads != spec.num_kv_heads
        layout = f"{spec.num_heads} heads of size {size} over {spec.num_kv_heads} KV heads"
        _claim(device.vendor, ("prefill", *variant, width), layout)
        decode = ("decode", *variant, size, spec.num_kv_heads, grouped)
        _claim(device.vendor, decode, layout)
        if spec.span is Span.CAUSAL and not needs_composing(spec):
            modes = (spec.query.fp8, spec.cache_maxima)
            weight, cache = ("FP8" if mode else "bfloat16" for mode in modes)
            _claim(device.vendor, (*decode, "dtypes"), f"{weight} weights and a {cache} KV cache")
            _claim(device.vendor, (*decode, "outputs"), f"{outputs} outputs of attention")


def rotary_table(rotary: Rotary | None, positions: int, head_dim: int) -> Array:
    """The fused ops' table, [2, positions, D]: cos, then sin. None is a rotation by zero."""
    if rotary is None:
        return bfloat16(np.tile(np.array([1, 0], np.float32)[:, None, None], (positions, head_dim)))
    rest = ((0, 0), (0, rotary.unrotated // 2))  # turned by zero too
    cos, sin = np.pad(rotary.cos, rest, constant_values=1), np.pad(rotary.sin, rest)
    return np.tile(bfloat16(np.stack([cos, sin])), 2)


def pair_order(rotary: Rotary) -> Array:
    """A head's places in the order that makes each pair (i, i + D / 2), the turned ones first."""
    size = 2 * rotary.cos.shape[1]
    places = np.arange(size)
    turned = places.reshape(-1, 2).T if rotary.interleaved else places.reshape(2, -1)
    return np.hstack([turned, size + np.arange(rotary.unrotated).reshape(2, -1)]).ravel()


def _folded(values: Array, order: Array | None, gain: float) -> Array:
    """Each head's rows in `order`, times `gain`, as bfloat16."""
    if order is not None:
        values = values.reshape(-1, len(order), *values.shape[1:])[:, order].reshape(values.shape)
    return bfloat16(values if math.isclose(gain, 1, rel_tol=1e-6) else values.astype("f4") * gain)


def _claim(vendor: Any, key: Hashable, layout: str) -> None:
    """The head layout and the dtypes are what cannot be folded away."""
    earlier = _layouts.setdefault(id(vendor), (vendor, {}))[1].setdefault(key, layout)
    if earlier != layout:
        raise ConfigError(
            f"this model has {layout}, and the plugin would run it on the recipes of an earlier "
            f"one with {earlier}; load it in a process of its own"
        )
