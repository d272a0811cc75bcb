"""Paged attention, one request at a time. Nq, Nk: query and KV heads. D: head size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta, Ints, Part
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.reference.layers import floats
from hpu_runner.ops.specs import AttendSpec, Rotary, Span


class Cache:
    """The KV cache, in host arrays, since Paddle copies a whole tensor to change a part of it."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        # [page, block, offset, a position's keys and then its values]
        self.pages = np.zeros((0, 0, block_size, 0), np.float32)
        self.groups: list[np.ndarray] = []  # views of those

    def allocate(self, layout: CacheLayout, blocks: int) -> None:
        widths = [group.num_kv_heads * (group.key_dim + group.value_dim) for group in layout.groups]
        size = (layout.num_pages, blocks, self.block_size, max(widths))
        self.pages = np.zeros(size, np.float32)
        self.groups = [
            self.pages[: group.num_layers, ..., :width]
            for group, width in zip(layout.groups, widths, strict=True)
        ]

    def write(
        self, layer: int, group: int, keys: Tensor, values: Tensor | None, meta: ForwardMeta
    ) -> None:
        blocks, offsets = np.divmod(meta.cache_slots[group], self.block_size)
        cached = [x.numpy() for x in (keys, values) if x is not None]
        self.groups[group][layer, blocks, offsets] = np.hstack(cached)

    def read(self, layer: int, group: int, part: Part, row: int, positions: Ints) -> np.ndarray:
        """One row's keys and values at K positions: [K, Nk * D and as many again, or none]."""
        view = part.blocks[group]
        table = view.block_list[view.block_starts[row] :][: view.block_counts[row]]
        columns, offsets = np.divmod(positions, self.block_size)
        if view.first_columns is not None:
            columns -= view.first_columns[row]
        if (columns < 0).any():
            raise ValueError("a row's blocks begin after the first key that it sees")
        both: np.ndarray = self.groups[group][layer, table[columns], offsets]
        return both

    def fill(self, blocks: Sequence[int], value: float) -> None:
        self.pages[:, list(blocks)] = value

    def copy(self, pairs: Ints) -> None:
        self.pages[:, pairs[:, 1]] = self.pages[:, pairs[:, 0]]


def rotate(rotary: Rotary, x: Tensor, meta: ForwardMeta) -> Tensor:
    """The rotary embedding of x [T, heads * D]."""
    cos, sin = floats(rotary.cos[meta.positions, None]), floats(rotary.sin[meta.positions, None])
    tokens, pairs = x.shape[0], cos.shape[-1]
    heads = x.reshape([tokens, -1, 2 * pairs + rotary.unrotated])
    axis = 3 if rotary.interleaved else 2  # the one that runs over a pair
    shape = [tokens, -1, pairs, 2] if rotary.interleaved else [tokens, -1, 2, pairs]
    paired = heads[:, :, : 2 * pairs].contiguous().reshape(shape)
    a, b = (half.contiguous() for half in paddle.unbind(paired, axis))
    turned = paddle.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(2)
    if rotary.unrotated:
        turned = paddle.concat([turned, heads[:, :, 2 * pairs :].contiguous()], axis=2)
    return turned.reshape(x.shape)


class Attend:
    """The contract's `attend`, with each row's scores held whole."""

    def __init__(self, spec: AttendSpec, cache: Cache) -> None:
        self.bias = None if spec.position_bias is None else spec.position_bias.astype(np.float32)
        self.cache, self.layer, self.group = cache, spec.cache_layer, spec.cache_group
        self.heads, self.kv_heads = spec.num_heads, spec.num_kv_heads
        self.scale, self.span, self.window = spec.scale, spec.span, spec.window
        self.soft_cap, self.latent_dim = spec.soft_cap, spec.latent_dim
        self.sinks = None if spec.sinks is None else spec.sinks.astype(np.float32)

    def __call__(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, meta: ForwardMeta
    ) -> Tensor:
        if keys is not None:
            self.cache.write(self.layer, self.group, keys, values, meta)
        by_head = queries.numpy().reshape(queries.shape[0], self.heads, -1)
        attended = np.zeros_like(by_head[..., : self.latent_dim])  # padding stays zero
        for part, first in ((meta.prefill, 0), (meta.decode, meta.prefill.num_tokens)):
            for row in range(len(part.slots)):
                start = first + part.token_starts[row]
                count = part.token_counts[row]
                # Drafts go one by one, or a NaN of theirs would reach the tokens before them.
                each = 1 if part is meta.decode else count
                for tokens in (slice(at, at + each) for at in range(start, start + count, each)):
                    positions = meta.positions[tokens]
                    attended[tokens] = self._attend(by_head[tokens], positions, part, row)
        return floats(attended.reshape(len(attended), -1))

    def _attend(self, queries: np.ndarray, positions: Ints, part: Part, row: int) -> np.ndarray:
        """[n, Nq, D] -> [n, Nq, D or L]"""
        source = part.source_lens[row]
        first, end = (source, positions[-1] + 1) if self.span is Span.CAUSAL else (0, source)
        if self.window:
            first = max(first, positions[0] - self.window + 1)
        key_positions = np.arange(first, end, dtype=np.int32)
        cached = self.cache.read(self.layer, self.group, part, row, key_positions)
        # [keys or values, Nq, K, D]
        cached = cached.reshape(len(cached), -1, self.kv_heads, queries.shape[2])
        cached = np.repeat(cached, self.heads // self.kv_heads, axis=2).transpose(1, 2, 0, 3)
        keys, values = floats(cached[0]), floats(cached[-1, ..., : self.latent_dim])

        distance = key_positions - positions[:, None]  # [n, K]
        bias = np.where((distance > 0) & (self.span is Span.CAUSAL), -np.inf, 0.0)
        if self.window:
            bias[distance <= -self.window] = -np.inf
        if self.bias is not None:
            reach = self.bias.shape[1] // 2
            bias = bias + self.bias[:, reach + np.clip(distance, -reach, reach)]

        scores = paddle.matmul(floats(queries.swapaxes(0, 1)), keys, transpose_y=True)
        scores = scores * floats(self.scale)
        if self.soft_cap:
            scores = paddle.tanh(scores / floats(self.soft_cap)) * floats(self.soft_cap)
        logits = (scores + floats(bias)).numpy()  # [Nq, n, K]
        if self.sinks is not None:
            sinks = np.broadcast_to(self.sinks[:, None, None], (*logits.shape[:2], 1))
            logits = np.concatenate([logits, sinks], axis=2)
        weights = paddle.nn.functional.softmax(floats(logits)).numpy()[..., : len(key_positions)]
        attended: Tensor = paddle.matmul(floats(weights), values)
        return attended.numpy().swapaxes(0, 1)
