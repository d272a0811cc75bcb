"""Paged attention, one request at a time. Nq, Nk: query and KV heads. D: head size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta, Ints, Part
from hpu_runner.ops.contract import Dtype
from hpu_runner.ops.reference.layers import Linear, Norm, floats
from hpu_runner.ops.specs import AttentionSpec, CacheShape, KeyValueSpec, Rotary, Span


class Cache:
    """Host arrays, since Paddle copies a whole tensor to change a part of it."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.allocate(CacheShape(0, 0, 0), 0)

    def allocate(self, shape: CacheShape, blocks: int) -> None:
        size = (shape.num_layers, 2, blocks, self.block_size, shape.num_kv_heads, shape.head_dim)
        self.data = np.zeros(size, np.float32)  # [layer, key or value, block, offset, Nk, D]

    def write(self, layer: int, slots: Ints, keys: Tensor, values: Tensor) -> None:
        blocks, offsets = np.divmod(slots, self.block_size)
        self.data[layer, 0, blocks, offsets] = keys.numpy()
        self.data[layer, 1, blocks, offsets] = values.numpy()

    def read(self, layer: int, table: Ints, positions: Ints) -> tuple[np.ndarray, np.ndarray]:
        columns, offsets = np.divmod(positions, self.block_size)
        keys, values = self.data[layer][:, table[columns], offsets]
        return keys, values

    def fill(self, blocks: Sequence[int], value: float) -> None:
        self.data[:, :, list(blocks)] = value

    def copy(self, pairs: Ints) -> None:
        self.data[:, :, pairs[:, 1]] = self.data[:, :, pairs[:, 0]]


def _rotate(x: Tensor, rotary: Rotary | None, positions: Ints) -> Tensor:
    """x: [T, heads, D]"""
    if rotary is None:
        return x
    cos, sin = floats(rotary.cos[positions, None]), floats(rotary.sin[positions, None])
    axis = 3 if rotary.interleaved else 2  # the one that runs over a pair
    tokens, heads, _ = x.shape
    pairs = x.reshape([tokens, heads, -1, 2] if rotary.interleaved else [tokens, heads, 2, -1])
    a, b = (half.contiguous() for half in paddle.unbind(pairs, axis))
    return paddle.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(x.shape)


class CacheWriter:
    def __init__(
        self, spec: KeyValueSpec, layer: int, rotary: Rotary | None, cache: Cache, dtype: Dtype
    ) -> None:
        self.key, self.value = Linear(spec.key, dtype), Linear(spec.value, dtype)
        self.norm = None if spec.key_norm is None else Norm(spec.key_norm)
        self.layer, self.rotary, self.cache = layer, rotary, cache

    def __call__(self, x: Tensor, meta: ForwardMeta) -> Tensor:
        by_head = [x.shape[0], *self.cache.data.shape[-2:]]
        keys, values = self.key(x).reshape(by_head), self.value(x).reshape(by_head)
        if self.norm:
            keys, _ = self.norm(keys)
        keys = _rotate(keys, self.rotary, meta.positions)
        self.cache.write(self.layer, meta.cache_slots[0], keys, values)
        return x


class Attention:
    def __init__(self, spec: AttentionSpec, cache: Cache, dtype: Dtype) -> None:
        self.query, self.output = Linear(spec.query, dtype), Linear(spec.output, dtype)
        self.norm = None if spec.query_norm is None else Norm(spec.query_norm)
        self.write = spec.key_value and CacheWriter(
            spec.key_value, spec.cache_layer, spec.rotary, cache, dtype
        )
        self.bias = None if spec.position_bias is None else spec.position_bias.astype(np.float32)
        self.cache, self.layer, self.rotary = cache, spec.cache_layer, spec.rotary
        self.heads, self.scale, self.span = spec.num_heads, spec.scale, spec.span

    def __call__(self, x: Tensor, meta: ForwardMeta) -> Tensor:
        if self.write:
            self.write(x, meta)
        queries = self.query(x).reshape([x.shape[0], self.heads, -1])
        if self.norm:
            queries, _ = self.norm(queries)
        rotated = _rotate(queries, self.rotary, meta.positions).numpy()

        attended = np.zeros_like(rotated)  # padding stays zero
        for part, first in ((meta.prefill, 0), (meta.decode, meta.prefill.num_tokens)):
            for row in range(len(part.slots)):
                start = first + part.token_starts[row]
                tokens = slice(start, start + part.token_counts[row])
                attended[tokens] = self._attend(rotated[tokens], meta.positions[tokens], part, row)
        return self.output(floats(attended.reshape(len(attended), -1)))

    def _attend(self, queries: np.ndarray, positions: Ints, part: Part, row: int) -> np.ndarray:
        """[n, Nq, D] -> [n, Nq, D]"""
        source = part.source_lens[row]
        first, end = (source, positions[-1] + 1) if self.span is Span.CAUSAL else (0, source)
        key_positions = np.arange(first, end, dtype=np.int32)
        view = part.blocks[0]
        table = view.block_list[view.block_starts[row] :][: view.block_counts[row]]
        keys, values = (
            floats(np.repeat(x, self.heads // x.shape[1], axis=1).swapaxes(0, 1))  # [Nq, K, D]
            for x in self.cache.read(self.layer, table, key_positions)
        )

        distance = key_positions - positions[:, None]  # [n, K]
        bias = np.where((distance > 0) & (self.span is Span.CAUSAL), -np.inf, 0.0)
        if self.bias is not None:
            reach = self.bias.shape[1] // 2
            bias = bias + self.bias[:, reach + np.clip(distance, -reach, reach)]

        scores = paddle.matmul(floats(queries.swapaxes(0, 1)), keys, transpose_y=True)
        weights = paddle.nn.functional.softmax(scores * floats(self.scale) + floats(bias))
        attended: Tensor = paddle.matmul(weights, values)
        return attended.numpy().swapaxes(0, 1)
