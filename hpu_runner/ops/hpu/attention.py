"""An attention block on the vendor's fused ops.

n: tokens in a part. H: hidden size. Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import copy

import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.inputs import PartInputs, PassInputs
from hpu_runner.ops.hpu.layers import Identity, Linear
from hpu_runner.ops.hpu.masked import MaskedAttention
from hpu_runner.ops.hpu.nan_guard import without_nan
from hpu_runner.ops.hpu.qkv import EPSILON, NEOX_STYLE, TRANSPOSE, PackedQkv
from hpu_runner.ops.hpu.scoring import needs_composing
from hpu_runner.ops.hpu.strips import BlockStrip
from hpu_runner.ops.specs import AttentionSpec, Span


class FusedAttention:
    """An attention block whose projections are fused too. `rotary` is [2, max_model_len, D]."""

    @staticmethod
    def takes(spec: AttentionSpec) -> bool:
        """The ops always write keys, rotate pairs (if only by zero), and have one norm's eps."""
        if spec.key_value is None or spec.head_dim % 2:
            return False
        norms = (spec.query_norm, spec.key_value.key_norm)
        plain = not any(norm and (norm.centered or norm.bias is not None) for norm in norms)
        return plain and len({norm and norm.eps for norm in norms}) == 1

    @staticmethod
    def has_fused_decode(spec: AttentionSpec) -> bool:
        return spec.span is Span.CAUSAL and not needs_composing(spec)

    def __init__(self, spec: AttentionSpec, cache: Cache, rotary: Tensor) -> None:
        assert spec.key_value
        self._device, self._cache, self._rotary = cache.device, cache, rotary
        self._group, self._layer = spec.cache_group, spec.cache_layer
        self._heads, self._head_dim = spec.num_heads, spec.head_dim
        self._fused_decode = self.has_fused_decode(spec)
        self._window, self._shares = spec.window, spec.window is None  # a window hides a prefix
        self._scale = spec.head_dim**-0.5 if self._fused_decode else spec.scale
        device, gain, maxima = self._device, spec.scale / self._scale, spec.cache_maxima
        self.qkv = PackedQkv(device, spec, spec.key_value, gain)
        self.output = Linear(device, spec.output)
        self._decode_scales = (
            fp8.decode_scales(device, maxima, spec.scale) if maxima else [None] * 4
        )
        self._head_scales: fp8.Scales = (None,) * 3
        attention_scales: fp8.Scales = ()
        if maxima and spec.output.fp8:  # or prefill converts keys and values with ordinary kernels
            self._head_scales, attention_scales = fp8.prefill_scales(
                device, maxima, gain, spec.output
            )
        self._attend = MaskedAttention(spec, cache, self._scale, self.output, attention_scales)
        self.kind = ("fused", self._attend.kind)  # layers of one kind need the same inputs
        self.claim_recipes(spec)

    def claim_recipes(self, spec: AttentionSpec) -> None:
        """For the weights as they are now."""
        self.qkv.claim_recipes(self._device, spec, self.output.weight.shape[1])

    def up_to_heads(self, spec: AttentionSpec, qkv_weight: Tensor) -> FusedAttention:
        """The same with another input weight, and an identity for the output projection."""
        inner = copy.copy(self)
        inner.qkv = copy.copy(self.qkv)
        inner.qkv.weight = qkv_weight
        inner.output = Identity(self._device, self._heads * self._head_dim)
        inner._attend = MaskedAttention(spec, self._cache, self._scale, inner.output)
        inner.claim_recipes(spec)
        return inner

    def request(self, inputs: PassInputs) -> list[object]:
        """Ask for the inputs that this layer will read, so that they join the step's upload."""
        wanted: list[object] = []
        group = inputs.groups[self._group]
        for part in filter(None, (group.prefill, group.decode)):
            if part is group.decode and self._fused_decode:
                wanted += [part.write_at, self._strips(part), self._shares and part.shared]
            else:
                wanted += [part.write_index, self._attend.request(part, has_keys=True)]
        return wanted

    def __call__(self, x: Tensor, meta: ForwardMeta, /) -> Tensor:
        group = meta.device.groups[self._group]
        prefill, decode = group.prefill, group.decode
        x = without_nan(self._device, x)
        if not decode:
            queries, own = self._write(x, prefill)
            result = self._attend(queries, prefill, own)
        elif not prefill:
            result = self._decode(x, decode)
        else:  # either part may read blocks that the other fills in this step
            queries, own = self._write(x[prefill.tokens], prefill)
            decoded = self._decode(x[decode.tokens], decode)
            result = paddle.concat([self._attend(queries, prefill, own), decoded])
        return self.output.add_bias(result)

    def _strips(self, part: PartInputs) -> list[BlockStrip]:
        return part.block_strips(self._window, sharing=self._shares)

    def _rotation(self, part: PartInputs, shape: tuple[int, ...]) -> Tensor:
        def gather() -> Tensor:
            return paddle.index_select(self._rotary, part.positions.tensor, axis=1).reshape(shape)

        return part.once((id(self._rotary), shape), gather)

    def _project(self, x: Tensor, part: PartInputs) -> tuple[Tensor, Tensor]:
        """x [n, H] -> queries [n, Nq, D], and keys and values [2, 1, n, Nk, D]."""
        qkv, vendor = self.qkv, self._device.vendor
        op, scales = vendor.fused_qkv_rope_bf16, fp8.Scales()
        if qkv.weight.dtype == fp8.FP8:
            op, scales = vendor.fused_qkv_rope, (*qkv.scales, *self._head_scales)
        results: list[Tensor] = op(
            x, qkv.weight, qkv.bias, self._rotation(part, (2, 1, part.size, 1, self._head_dim)),
            *scales, qkv.query_norm, qkv.key_norm,
            self._head_dim, self._heads, 1, TRANSPOSE, NEOX_STYLE, EPSILON,
        )  # fmt: skip
        queries, keys_values = results
        return queries.reshape(queries.shape[1:]), keys_values

    def _write(self, x: Tensor, part: PartInputs) -> tuple[Tensor, Tensor]:
        """`_project`, and cache the keys and values."""
        queries, keys_values = self._project(x, part)
        index = part.write_index.tensor
        return queries, self._cache.write(self._group, self._layer, index, keys_values)

    def _decode(self, x: Tensor, part: PartInputs) -> Tensor:
        qkv = self.qkv
        if not self._fused_decode:
            return self._attend(self._write(x, part)[0], part)
        layer = self._cache.layers[self._layer]
        rotation = self._rotation(part, (2, part.size, 1, self._head_dim))
        blocks, offsets = part.write_at

        result: Tensor | None = None
        for strip in self._strips(part):
            share: Tensor = self._device.vendor.fused_block_attention(
                x, rotation, layer.keys, layer.values, *strip.arguments,
                blocks.tensor, offsets.tensor,
                qkv.weight, qkv.bias, self.output.weight, qkv.query_norm, qkv.key_norm,
                *qkv.scales, *self._decode_scales, *self.output.scales,
                self._head_dim, self._heads, self._scale, TRANSPOSE, NEOX_STYLE, EPSILON,
            )  # fmt: skip
            # A row with no blocks in a strip gets zeros from it.
            result = share if result is None else paddle.add(result, share)
        assert result is not None
        if self._device.first_time(("sum of strips", *result.shape)):  # warmup never fills a second
            paddle.add(result, self._device.zeros(result.shape))
        if self._shares and part.shared:
            return self._attend.over_shared(self._project(x, part)[0], part, result)
        return result
