"""The small ops of attention: rotate heads, cache keys and values, and attend over the cache.

T: tokens in a pass. n: tokens in a part. Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.hpu.inputs import PartInputs, PassInputs
from hpu_runner.ops.hpu.layers import Linear
from hpu_runner.ops.hpu.masked import MaskedAttention
from hpu_runner.ops.hpu.nan_guard import without_nan
from hpu_runner.ops.hpu.qkv import pair_order, rotary_table
from hpu_runner.ops.specs import AttendSpec, Rotary

_SIGN_BIT = 0x8000  # of a bfloat16


class Rotate:
    """The rotary embedding as x * cos + partner * sin, with the sign folded into sin."""

    kind = "rotate"

    def __init__(self, device: Device, spec: Rotary) -> None:
        self._size = 2 * spec.cos.shape[1] + spec.unrotated
        order, table = pair_order(spec), rotary_table(spec, len(spec.cos), self._size)
        table[1, :, : self._size // 2] ^= _SIGN_BIT
        places = np.argsort(order)
        self._table = device.put(table[:, :, places])  # [2, positions, D]
        # A product, since gathering values one by one costs as much as gathering 128 each.
        self._partners = device.weight(
            np.eye(self._size)[:, np.roll(order, self._size // 2)[places]]
        )

    def request(self, inputs: PassInputs) -> list[object]:
        return [inputs.positions]

    def __call__(self, x: Tensor, meta: ForwardMeta, /) -> Tensor:
        tokens, size = x.shape[0], self._size
        by_head = [tokens, -1, size]
        table = paddle.index_select(self._table, meta.device.positions.tensor, axis=1)
        table = table.reshape([2 * tokens, 1, size])
        partners = paddle.matmul(x.reshape([-1, size]), self._partners)
        kept = paddle.multiply(x.reshape(by_head), table[:tokens])
        turned = paddle.multiply(partners.reshape(by_head), table[tokens:])
        return paddle.add(kept, turned).reshape(x.shape)


class WriteCache:
    """The op that caches keys and values. With `finite`, the caller has taken out any NaN."""

    def __init__(self, cache: Cache, layer: int, group: int, *, finite: bool = False) -> None:
        self._cache, self._layer, self._group, self._finite = cache, layer, group, finite
        self.kind = ("write cache", group)

    def request(self, inputs: PassInputs) -> list[object]:
        return [inputs.groups[self._group].write_index]

    def __call__(self, keys: Tensor, values: Tensor | None, meta: ForwardMeta, /) -> None:
        both = keys if values is None else paddle.concat([keys, values])
        if not self._finite:
            both = without_nan(self._cache.device, both)
        index = meta.device.groups[self._group].write_index.tensor
        self._cache.write(self._group, self._layer, index, both)


class Attend:
    """The contract's `attend`.

    With `output` it is the second half of an attention block: it takes inputs that hold no NaN,
    and applies that projection too.
    """

    def __init__(self, spec: AttendSpec, cache: Cache, output: Linear | None = None) -> None:
        self._device, self._group, self._output = cache.device, spec.cache_group, output
        self._by_head = [-1, spec.num_heads, spec.head_dim]
        self._write = WriteCache(cache, spec.cache_layer, self._group, finite=output is not None)
        self._attend = MaskedAttention(spec, cache, spec.scale, output)
        self.kind = ("attend", self._attend.kind)

    def request(self, inputs: PassInputs) -> list[object]:
        return [self._write.request(inputs), *map(self._attend.request, self._parts(inputs))]

    def __call__(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, meta: ForwardMeta, /
    ) -> Tensor:
        if keys is not None:
            self._write(keys, values, meta)
        if self._output is None:
            queries = without_nan(self._device, queries)
        results = [
            self._attend(queries[part.tokens].reshape(self._by_head), part)
            for part in self._parts(meta.device)
        ]
        result = paddle.concat(results) if len(results) > 1 else results[0]
        return result if self._output is None else self._output.add_bias(result)

    def _parts(self, inputs: PassInputs) -> list[PartInputs]:
        group = inputs.groups[self._group]
        return [part for part in (group.prefill, group.decode) if part]
