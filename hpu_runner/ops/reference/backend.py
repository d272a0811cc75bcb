"""The op contract, assembled from the reference ops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import Floats, ForwardMeta
from hpu_runner.forward_meta.sampling import Samples
from hpu_runner.forward_meta.step import Output, Step
from hpu_runner.ops import specs
from hpu_runner.ops.cache_layout import CacheLayout, CacheNeed
from hpu_runner.ops.composed import ComposingBackend
from hpu_runner.ops.contract import (
    AddNorm,
    AttendOp,
    BackendOptions,
    Embedding,
    PairOp,
    PassOp,
    RowOp,
    WriteOp,
)
from hpu_runner.ops.formats import count_bytes
from hpu_runner.ops.groups import Group
from hpu_runner.ops.host_feed import HostFeed
from hpu_runner.ops.host_limits import memory_for_rank
from hpu_runner.ops.lora import Adapter
from hpu_runner.ops.reference import layers, sampler
from hpu_runner.ops.reference.attention import Attend, Cache, rotate
from hpu_runner.ops.reference.heads import head_linear, join_heads
from hpu_runner.ops.reference.layers import floats, ints, take
from hpu_runner.ops.reference.lora import Seats


class ReferenceBackend(ComposingBackend):
    """Plain Paddle in float32. It has the small ops alone, and fuses nothing."""

    def __init__(self, options: BackendOptions) -> None:
        options.require_served("reference")
        super().__init__(options)
        self._cache = Cache(options.limits.block_size)
        self._feed = HostFeed(options.limits)
        self._seats = Seats(options.dtype)

    def beside(self, options: BackendOptions) -> ReferenceBackend:
        other = ReferenceBackend(options)
        other._feed = self._feed
        return other

    def embedding(self, spec: specs.EmbeddingSpec) -> Embedding:
        return layers.Embedding(spec, self.options.dtype)

    def add_norm(self, spec: specs.NormSpec) -> AddNorm:
        return layers.Norm(spec)

    def head_norm(self, spec: specs.NormSpec) -> RowOp:
        return layers.head_norm(spec)

    def linear(self, spec: specs.Projection) -> RowOp:
        linear = layers.Linear(spec, self.options.dtype)
        return self._seats.adapted(linear, spec.lora) if spec.lora else linear

    def head_linear(self, weights: specs.Weights) -> RowOp:
        return head_linear(weights, self.options.dtype)

    def join_heads(self, heads: int) -> PairOp:
        return partial(join_heads, heads)

    def head(self, spec: specs.Projection) -> RowOp:
        return layers.Linear(spec, self.options.dtype)

    def activation(self, name: specs.Activation) -> RowOp:
        return layers.ACTIVATIONS[name]

    def scale(self, factor: float) -> RowOp:
        return lambda x: x * factor

    def clamped_gate(self, spec: specs.ClampedGate) -> PairOp:
        return partial(layers.clamped_gate, spec)

    def rotate(self, spec: specs.Rotary) -> PassOp:
        return partial(rotate, spec)

    def write_cache(self, layer: int, group: int = 0) -> WriteOp:
        return partial(self._cache.write, layer, group)

    def attend(self, spec: specs.AttendSpec) -> AttendOp:
        return Attend(spec, self._cache)

    def route(self, spec: specs.RouteSpec) -> RowOp:
        return layers.route(spec)

    def weigh(self, column: int) -> PairOp:
        return lambda x, weights: x * floats(weights.numpy()[:, column, None])

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def all_reduce(self, group: Group) -> RowOp:
        def summed(x: Tensor) -> Tensor:
            group.all_reduce(x)
            return x

        return summed

    def across_ranks(self, op: RowOp, data: Group, world: Group) -> RowOp:
        def shared(x: Tensor) -> Tensor:
            everyone = op(data.all_gather(x))
            world.all_reduce(everyone)
            return take(everyone, data.rank * x.shape[0] + np.arange(x.shape[0]))

        return shared

    def gather_vocab(self, group: Group, vocab_size: int) -> RowOp:
        def joined(logits: Tensor) -> Tensor:
            shards = np.split(group.all_gather(logits).numpy(), group.size)
            return floats(np.hstack(shards)[:, :vocab_size])

        return joined

    def block_bytes(self, layout: CacheLayout) -> int:
        self._require_served(layout)
        return layout.block_bytes(self.options.limits.block_size, "float32")

    def narrow_bytes(self, spec: specs.Projection) -> int:
        """It widens codes exactly, whatever the dtype."""
        return count_bytes(spec.weight.size, "float32")

    def free_memory(self) -> int:
        return memory_for_rank(self.options.local_ranks) // 2

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        self._require_served(layout)
        self._cache.allocate(layout, num_blocks + 1)

    def fill_blocks(self, blocks: Sequence[int], value: float) -> None:
        self._cache.fill(blocks, value)

    def seat_adapter(self, seat: int, adapter: Adapter) -> None:
        self._seats.put(seat, adapter)

    def upload(self, step: Step, *, overlapped: bool = False) -> None:
        self._seats.of_tokens = step.adapter_seats
        self._cache.copy(step.block_copies)
        for meta in step.passes.values():
            self.feed(meta)

    def feed(self, meta: ForwardMeta) -> None:
        meta.ids_remove_padding = ints(self._feed.token_ids(meta).copy())

    def gather_rows(self, hidden: Tensor, output: Output) -> Tensor:
        if output.lengths is None:
            return take(hidden, output.rows)
        runs = zip(output.rows, output.lengths, strict=True)
        return paddle.stack([take(hidden, at + np.arange(n)).mean(axis=0) for at, n in runs])

    def sample(self, logits: Tensor, output: Output) -> Samples:
        assert output.sampling
        samples = sampler.sample(logits.numpy(), output.sampling)
        self._feed.keep(output, samples)
        return samples

    def read_samples(self, handle: Samples) -> Samples:
        return handle

    def to_host(self, x: Tensor) -> Floats:
        return x.numpy()

    def from_host(self, x: Floats) -> Tensor:
        return floats(x)

    def _require_served(self, layout: CacheLayout) -> None:
        served = [CacheNeed.MIXED_WIDTHS, CacheNeed.WINDOW, CacheNeed.LATENT]
        layout.require_served("reference", "float32", served)
