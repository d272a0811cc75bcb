"""Attention on the vendor's fused ops.

n: tokens in a part. K: keys in a strip. Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.hpu.biased import biased_attention
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Device, Field
from hpu_runner.ops.hpu.inputs import BlockStrip, PartInputs, PassInputs
from hpu_runner.ops.hpu.layers import Linear
from hpu_runner.ops.hpu.plain_qkv import KeysValues, PlainQkv
from hpu_runner.ops.hpu.qkv import EPSILON, NEOX_STYLE, TRANSPOSE, PackedQkv
from hpu_runner.ops.specs import AttentionSpec, KeyValueSpec, Span

_NO_FP8_SCALES = (None,) * 8


def without_nan(device: Device, x: Tensor) -> Tensor:
    """Both attention ops would spread one token's NaN to every row, and leave it in the cache.

    The residual stream keeps it, so that the token's own logits are NaN and its request fails.
    """
    return paddle.where(device.is_finite(x), x, device.zeros(x.shape))


class Attention:
    """`rotary` is [2, max_model_len, D], and `position_bias` float32 [Nq, 2 * M + 1]."""

    def __init__(
        self, spec: AttentionSpec, cache: Cache, rotary: Tensor, position_bias: Tensor | None
    ) -> None:
        self._device, self._cache, self._layer = cache.device, cache, spec.cache_layer
        self._heads, self._head_dim = spec.num_heads, spec.head_dim
        self._span, self._rotary, self._position_bias = spec.span, rotary, position_bias
        # The fused ops always write keys, and rotate them in pairs, if only by zero.
        fused = spec.key_value if spec.head_dim % 2 == 0 else None
        # The decode op's bias has no axis for heads.
        self._fused_decode = bool(fused and spec.span is Span.CAUSAL and position_bias is None)
        self._scale = spec.head_dim**-0.5 if self._fused_decode else spec.scale
        self._qkv: PackedQkv | PlainQkv
        if fused:
            self._qkv = PackedQkv(self._device, spec, fused, spec.scale / self._scale)
        else:
            self._qkv = PlainQkv(self._device, spec)
        self._output = Linear(self._device, spec.output)
        # Layers of one kind need the same inputs.
        self.kind = (spec.span, self._fused_decode, position_bias is None)

    def request(self, inputs: PassInputs) -> list[object]:
        """Ask for the inputs that this layer will read, so that they join the step's upload."""
        wanted: list[object] = []
        for part in filter(None, (inputs.prefill, inputs.decode)):
            if part is inputs.decode and self._fused_decode:
                wanted += [part.write_at, part.block_strips]
                continue
            wanted += [part.write_index, part.read_indices, part.opening(self._span)]
            if self._position_bias is not None:
                wanted.append(part.own_keys)
        return wanted

    def __call__(self, x: Tensor, meta: ForwardMeta, /) -> Tensor:
        prefill, decode = meta.device.prefill, meta.device.decode
        x = without_nan(self._device, x)
        if not decode:
            result = self._attend(self._write(x, prefill), prefill)
        elif not prefill:
            result = self._decode(x, decode)
        else:  # either part may read blocks that the other fills in this step
            queries = self._write(x[prefill.tokens], prefill)
            decoded = self._decode(x[decode.tokens], decode)
            result = paddle.concat([self._attend(queries, prefill), decoded])
        return self._output.add_bias(result)

    def _rotation(self, part: PartInputs, shape: tuple[int, ...]) -> Tensor:
        def gather() -> Tensor:
            return paddle.index_select(self._rotary, part.positions.tensor, axis=1).reshape(shape)

        return part.once((id(self._rotary), shape), gather)

    def _write(self, x: Tensor, part: PartInputs) -> Tensor:
        """Cache the keys and values of x [n, H]. Returns its queries, [1, n, Nq, D]."""
        qkv = self._qkv
        if isinstance(qkv, PlainQkv):
            if qkv.keys_values:
                self._cache.write(self._layer, part.write_index.tensor, qkv.keys_values(x))
            return qkv.queries(x).reshape([1, part.size, self._heads, self._head_dim])
        results: list[Tensor] = self._device.vendor.fused_qkv_rope_bf16(
            x, qkv.weight, qkv.bias, self._rotation(part, (2, 1, part.size, 1, self._head_dim)),
            qkv.query_norm, qkv.key_norm,
            self._head_dim, self._heads, 1, TRANSPOSE, NEOX_STYLE, EPSILON,
        )  # fmt: skip
        queries, keys_values = results
        self._cache.write(self._layer, part.write_index.tensor, keys_values)
        return queries

    def _attend(self, queries: Tensor, part: PartInputs) -> Tensor:
        """The rows' queries, packed as a batch of one, under a mask that keeps the rows apart."""
        mask = part.once(("mask", self._span), lambda: part.bias(part.opening(self._span)))

        def attend(index: Field) -> Tensor:
            keys_values = self._cache.read(self._layer, index.tensor)
            if self._position_bias is not None:
                heads = biased_attention(
                    self._device, queries, keys_values, mask, self._position_bias, part, self._scale
                )
                return heads @ self._output.weight
            # The mask has the rank of the op's scores, which gain an axis if heads are grouped.
            grouped = keys_values.shape[3] != self._heads
            shaped = mask.reshape([1] * (3 if grouped else 2) + [part.size, -1])
            result: Tensor = self._device.vendor.fused_sdpa_proj_t(
                queries, keys_values, shaped, None, self._output.weight, self._scale, False, 0
            )
            return result

        return part.over_strips(part.read_indices, attend)

    def _decode(self, x: Tensor, part: PartInputs) -> Tensor:
        qkv = self._qkv
        if not self._fused_decode or isinstance(qkv, PlainQkv):
            return self._attend(self._write(x, part), part)
        layer = self._cache.layers[self._layer]
        rotation = self._rotation(part, (2, part.size, 1, self._head_dim))
        blocks, offsets = part.write_at

        def attend(strip: BlockStrip) -> Tensor:
            mapping, bias = part.once(
                strip, lambda: (part.mapping(strip), part.bias(strip.opening))
            )
            result: Tensor = self._device.vendor.fused_block_attention(
                x, rotation, layer.keys, layer.values,
                strip.groups.tensor, strip.blocks.tensor, mapping, bias,
                blocks.tensor, offsets.tensor,
                qkv.weight, qkv.bias, self._output.weight, qkv.query_norm, qkv.key_norm,
                *_NO_FP8_SCALES,
                self._head_dim, self._heads, self._scale, TRANSPOSE, NEOX_STYLE, EPSILON,
            )  # fmt: skip
            return result

        return part.over_strips(part.block_strips, attend)


class CacheWriter:
    kind = "cache writer"

    def __init__(self, spec: KeyValueSpec, cache: Cache, layer: int) -> None:
        self._cache, self._layer = cache, layer
        self._keys_values = KeysValues(cache.device, spec)

    def request(self, inputs: PassInputs) -> list[object]:
        return [inputs.write_index]

    def __call__(self, x: Tensor, meta: ForwardMeta, /) -> Tensor:
        both = self._keys_values(without_nan(self._cache.device, x))
        self._cache.write(self._layer, meta.device.write_index.tensor, both)
        return x
