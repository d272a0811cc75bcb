"""Attention under a mask, a launch for each tile.

n: tokens in a part. A tile has B segments of S queries, each against K keys. H: hidden size.
Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from hpu_runner.forward_meta.shapes import MOST_PAIRS
from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.inputs import PartInputs
from hpu_runner.ops.hpu.layers import Linear
from hpu_runner.ops.hpu.paged import PagedAttention
from hpu_runner.ops.hpu.plain_attention import plain_attention, score_bias
from hpu_runner.ops.hpu.scoring import Scoring, needs_composing
from hpu_runner.ops.hpu.shared import SharedInputs
from hpu_runner.ops.hpu.tiles import TileInputs
from hpu_runner.ops.specs import AttendSpec, Span


class MaskedAttention:
    """One part's attention. With `output`, through that projection's weight, but not its bias.

    Where it is composed, a causal decode part needs no mask across rows, and is paged instead.
    With `fp8_scales`, the queries are FP8, and meet the cache as it is.
    """

    def __init__(
        self,
        spec: AttendSpec,
        cache: Cache,
        scale: float,
        output: Linear | None,
        fp8_scales: fp8.Scales = (),
    ) -> None:
        cache.note_layer(spec)
        self._group, self._fp8_scales = spec.cache_group, fp8_scales
        self._device, self._cache, self._layer = cache.device, cache, spec.cache_layer
        self._span, self._scale, self._output = spec.span, scale, output
        self._position_bias: Tensor | None = None
        if spec.position_bias is not None:
            table = spec.position_bias.astype(np.float32)
            key = (table.shape, table.tobytes())
            self._device.note_parameter(table)
            self._position_bias = self._device.constant(key, lambda: table)
        self._fused = output is not None and not needs_composing(spec)
        self._window, self._scoring = spec.window, Scoring(self._device, spec, scale)
        self._paged: PagedAttention | None = None
        if not self._fused and spec.span is Span.CAUSAL and spec.position_bias is None:
            self._paged = PagedAttention(spec, cache, self._scoring, output)
        self.kind = (spec.cache_group, spec.span, spec.window, self._fused, self._scoring.is_wide)
        # Layers that agree in this run the same recipes.
        heads = (spec.num_heads, spec.num_kv_heads, spec.head_dim)
        self._recipes = (
            self.kind,
            heads,
            self._scoring.kind,
            output and tuple(output.weight.shape),
        )

    def request(self, part: PartInputs, *, has_keys: bool = False) -> list[object]:
        """`has_keys`: the call will pass the part's own keys and values."""
        if self._paged and not part.is_prefill:
            return self._paged.request(part)
        tiles, wanted = part.tiles, list[object]()
        real = [] if has_keys and self._is_causal(part) else tiles.real
        for tile in real + tiles.idle:
            biased = self._position_bias is not None
            opening = tile.opening(self._span, self._window)
            wanted += [tile.read_index, opening, biased and tile.own_keys]
        if joined := tiles.idle + (real if tiles.joined else []):
            wanted += tiles.request_join(joined)
        return wanted

    def __call__(self, queries: Tensor, part: PartInputs, own: Tensor | None = None) -> Tensor:
        """[n, Nq, D] -> [n, Nq * D], or [n, H]. `own` [2, 1, n, Nk, D] is in the cache too."""
        if self._paged and not part.is_prefill:
            return self._paged(queries, part)
        tiles = part.tiles

        def attend(tile: TileInputs) -> Tensor:
            bias = part.once((tile, self.kind, id(self._position_bias)), lambda: self._bias(tile))
            return self._attend(queries[tile.tokens], tile, bias)

        def rehearse() -> None:
            tiles.join(
                tiles.idle, lambda tile: self._attend(queries[tile.tokens], tile, self._bias(tile))
            )

        if tiles.idle:
            part.once(self._recipes, rehearse)
        if own is not None and self._is_causal(part):
            return self._sdpa(queries.reshape([1, *queries.shape]), self._as_queries(own), None)
        return tiles.join(tiles.real, attend) if tiles.joined else attend(tiles.real[0])

    def over_shared(self, queries: Tensor, part: PartInputs, result: Tensor) -> Tensor:
        """`result` [n, H], with the rows that share a prefix filled in."""
        for tile in part.shared:
            mask = part.once(tile, tile.opening.bias)
            result = tile.put(result, self._attend(tile.take(queries), tile, mask))
        return result

    def _is_causal(self, part: PartInputs) -> bool:
        """Whether the op's causal mode serves, which needs no mask and no gather."""
        fits = self._fused and self._span is Span.CAUSAL and part.size**2 <= MOST_PAIRS
        return fits and part.size <= (self._window or part.size) and part.is_one_fresh_prompt

    def _bias(self, tile: TileInputs) -> Tensor:
        mask = tile.opening(self._span, self._window).bias()
        return mask if self._fused else score_bias(self._device, mask, self._position_bias, tile)

    def _attend(self, queries: Tensor, tile: TileInputs | SharedInputs, bias: Tensor) -> Tensor:
        segments, count, _ = tile.shape
        queries = queries.reshape([segments, count, *queries.shape[1:]])
        kept = self._cache.read(self._layer, tile.read_index.tensor, segments)
        keys_values = self._as_queries(kept)
        if not self._fused:
            heads = plain_attention(queries, keys_values, bias, self._scoring)
            return heads if self._output is None else heads @ self._output.weight
        # The mask has the rank of the op's scores, which gain an axis if heads are grouped.
        grouped = keys_values.shape[3] != queries.shape[2]
        mask = bias.reshape([segments, *[1] * (1 + grouped), count, -1])
        return self._sdpa(queries, keys_values, mask)

    def _as_queries(self, kept: Tensor) -> Tensor:
        """Keys and values of the cache, in the dtype of the queries."""
        return kept if self._fp8_scales else self._cache.widened(self._group, self._layer, kept)

    def _sdpa(self, queries: Tensor, keys_values: Tensor, mask: Tensor | None) -> Tensor:
        assert self._output
        vendor, (multiplier, descale) = self._device.vendor, self._output.scales
        op, scales = vendor.fused_sdpa_proj_t, fp8.Scales()
        if descale is not None:
            op = vendor.fused_sdpa_proj
            scales = (*(self._fp8_scales or (*[None] * 6, multiplier)), descale)
        result: Tensor = op(
            queries, keys_values, mask, None, self._output.weight, *scales,
            self._scale, mask is None, 0,
        )  # fmt: skip
        return result
