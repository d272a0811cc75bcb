"""The op contract on the CPU. Ops take and yield float32, whatever the width of the weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.meta import Floats, ForwardMeta
from hpu_runner.forward_meta.sampling import Samples
from hpu_runner.forward_meta.step import Output, Step
from hpu_runner.ops import latent, specs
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
)
from hpu_runner.ops.cpu import _native, collectives, host, layers
from hpu_runner.ops.cpu.capture import Captured
from hpu_runner.ops.cpu.codes import layout_of
from hpu_runner.ops.cpu.launcher import Launcher
from hpu_runner.ops.cpu.packing import Packer
from hpu_runner.ops.cpu.tensors import Results, view, wrap
from hpu_runner.ops.formats import count_bytes
from hpu_runner.ops.groups import Group
from hpu_runner.ops.host_feed import HostFeed
from hpu_runner.ops.host_limits import memory_for_rank, usable_cores
from hpu_runner.ops.lora import Adapter

# A step's buffers together hold less than this many matrices of its widest layer's size.
_LIVE_MATRICES = 8
# As in kernels.h: the positions that an int8 cache stores together, and its largest head.
_INT8_BUNDLE, _MAX_INT8_HEAD_DIM = 16, 512


class CpuBackend(ComposingBackend):
    """Native SIMD kernels, on a pool of threads."""

    threads: int
    fused_options = frozenset(
        {"bias", "scales", "lora", "centered", "gate", "activation", "clamp"}
        | {"cache_group", "span", "position_bias", "rotary", "interleaved", "unrotated"}
        | {"query_norm", "key_norm", "window", "soft_cap", "sinks"}
    )

    def __init__(self, options: BackendOptions, beside: CpuBackend | None = None) -> None:
        options.require_served("cpu", weights=["int8", "int4"], caches=["int8"])
        if options.cache_dtype == "int8" and options.limits.block_size % _INT8_BUNDLE:
            raise ConfigError(
                f"kv_cache_dtype int8 needs a block size that is a multiple of {_INT8_BUNDLE}, "
                f"not {options.limits.block_size}"
            )
        super().__init__(options)
        self.path = host.choose_path()
        self.threads = options.threads or max(1, usable_cores() // options.local_ranks)
        self._machine: _native.Machine = (
            beside._machine if beside else host.start_machine(self.path, self.threads)
        )
        self.description = f"{self.path}, {self.threads} thread{'s' * (self.threads != 1)}"
        self._block_size = options.limits.block_size
        self._cache = _native.KvCache(
            self._machine, _native.Format[options.cache_dtype], self._block_size
        )
        self._launcher = Launcher(self._machine)
        self._pack = Packer(self._machine, self._cache, options)
        self._add = layers.Pair(self._launcher, _native.Add(self._machine))
        self._multiply = layers.Pair(self._launcher, _native.Multiply(self._machine))
        self._ids, self._rows = Results(np.int32), Results()
        self._feed: HostFeed = beside._feed if beside else HostFeed(options.limits)
        self._widest_layer = self._widest_head = 0

    def beside(self, options: BackendOptions) -> CpuBackend:
        return CpuBackend(options, self)

    def embedding(self, spec: specs.EmbeddingSpec) -> Embedding:
        self._widest_head = max(self._widest_head, len(spec.tokens))
        format = None if spec.untied else self._pack.head_format
        tokens = self._pack.linear([specs.Projection(spec.tokens)], format=format)
        op = self._pack.embedding(spec, tokens)
        return layers.Embedding(self._launcher, op, tokens, spec.tokens.shape)

    def add_norm(self, spec: specs.NormSpec) -> AddNorm:
        return layers.AddNorm(self._launcher, self._pack.norm(spec))

    def head_norm(self, spec: specs.NormSpec) -> RowOp:
        return layers.Layer(self._launcher, _native.HeadNorm(self._pack.norm(spec)))

    def linear(self, spec: specs.Projection) -> RowOp:
        return self._layer(self._pack.linear([spec]), spec.shape)

    def head_linear(self, weights: specs.Weights) -> RowOp:
        heads, outputs, inputs = weights.shape
        return self._layer(self._pack.head_linear(weights), (heads * outputs, heads * inputs))

    def join_heads(self, heads: int) -> PairOp:
        return layers.Join(self._launcher, _native.JoinHeads(self._machine, heads))

    def head(self, spec: specs.Projection) -> RowOp:
        self._widest_head = max(self._widest_head, spec.shape[0])
        op = self._pack.linear([spec], format=self._pack.head_format)
        return layers.Head(self._launcher, op, spec.shape[0])

    def activation(self, name: specs.Activation) -> RowOp:
        op = _native.Activate(self._machine, _native.Activation[name])
        return layers.Layer(self._launcher, op)

    def scale(self, factor: float) -> RowOp:
        return layers.Layer(self._launcher, _native.Scale(self._machine, factor))

    def clamped_gate(self, spec: specs.ClampedGate) -> PairOp:
        return layers.Pair(self._launcher, _native.ClampedGate(self._machine, *spec))

    def rotate(self, spec: specs.Rotary) -> PassOp:
        return layers.Layer(self._launcher, self._pack.rotary(spec))

    def write_cache(self, layer: int, group: int = 0) -> layers.WriteCache:
        return layers.WriteCache(self._launcher, _native.WriteCache(self._cache, group, layer))

    def attend(self, spec: specs.AttendSpec) -> AttendOp:
        write = self.write_cache(spec.cache_layer, spec.cache_group)
        read = layers.Layer(
            self._launcher, self._pack.attend(spec), spec.num_heads * spec.value_dim
        )
        return layers.Attend(write, read)

    def route(self, spec: specs.RouteSpec) -> RowOp:
        return self._layer(self._pack.route(spec), spec.router.shape)

    def weigh(self, column: int) -> PairOp:
        return layers.Pair(self._launcher, _native.Weigh(self._machine, column))

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._add(x, y)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._multiply(x, y)

    def _fuses(self, spec: object) -> bool:
        return super()._fuses(spec) and self._pack.can_join(spec)

    def attention(self, spec: specs.AttentionSpec) -> PassOp:
        if not self._fuses(spec):
            return super().attention(spec)
        return self._layer(self._pack.attention(spec), spec.output.shape)

    def latent_attention(self, spec: specs.LatentAttentionSpec) -> PassOp:
        return latent.compose(self, spec, self._latent_attend)

    def _latent_attend(
        self, absorbing: specs.Weights, spec: specs.AttendSpec, expanding: specs.Weights
    ) -> layers.LatentAttend:
        self._widest_layer = max(self._widest_layer, spec.num_heads * spec.head_dim)
        absorb, expand = map(self._pack.head_linear, (absorbing, expanding))
        op = _native.LatentAttend(absorb, self._pack.attend(spec), expand)
        write = self.write_cache(spec.cache_layer, spec.cache_group)
        return layers.LatentAttend(self._launcher, write, op, spec.num_heads * expanding.shape[1])

    def mlp(self, spec: specs.MlpSpec) -> RowOp:
        if not self._fuses(spec):
            return super().mlp(spec)
        return self._layer(self._pack.mlp(spec), spec.down.shape)

    def mix_experts(self, experts: Sequence[specs.MlpSpec], first_expert: int) -> PairOp:
        if not self._fuses(experts):
            return super().mix_experts(experts, first_expert)
        self._widest_layer = max([self._widest_layer, *(spec.up.shape[0] for spec in experts)])
        op = _native.MixExperts(self._machine, list(map(self._pack.mlp, experts)), first_expert)
        return layers.Pair(self._launcher, op)

    def _layer(self, op: _native.Op, last_weight: tuple[int, ...]) -> layers.Layer:
        self._widest_layer = max(self._widest_layer, *last_weight)
        return layers.Layer(self._launcher, op, last_weight[0])

    def all_reduce(self, group: Group) -> RowOp:
        return collectives.all_reduce(self._launcher, group)

    def across_ranks(self, op: RowOp, data: Group, world: Group) -> RowOp:
        return collectives.across_ranks(self._launcher, op, data, world)

    def gather_vocab(self, group: Group, vocab_size: int) -> RowOp:
        return collectives.gather_vocab(self._launcher, group, vocab_size)

    def capture(self, forward: PassOp) -> PassOp:
        return Captured(self._launcher, forward)

    def block_bytes(self, layout: CacheLayout) -> int:
        return self._cache.block_bytes(self._native_groups(layout))

    def narrow_bytes(self, spec: specs.Projection) -> int | None:
        layout = layout_of(spec, self.options)
        return spec.shape[0] * layout.row_bytes() if layout else None

    def free_memory(self) -> int:
        limits = self.options.limits
        activations = _LIVE_MATRICES * limits.max_num_batched_tokens * self._widest_layer
        logits = (2 * limits.max_output_rows + _LIVE_MATRICES * self.threads) * self._widest_head
        share = memory_for_rank(self.options.local_ranks) - self._pack.seats.most_bytes
        return share - count_bytes(activations + logits, "float32")

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        try:
            self._cache.allocate(self._native_groups(layout), num_blocks + 1)
        except MemoryError:
            size = num_blocks * self.block_bytes(layout) / 2**30
            raise ConfigError(f"there is no room for {size:.1f} GiB of KV cache") from None

    def _native_groups(self, layout: CacheLayout) -> list[tuple[int, int, int, int]]:
        served = [CacheNeed.MIXED_WIDTHS, CacheNeed.WINDOW, CacheNeed.LATENT]
        layout.require_served("cpu", self.options.dtype, served)
        if self.options.cache_dtype == "int8" and any(
            not g.value_dim or g.key_dim > _MAX_INT8_HEAD_DIM for g in layout.groups
        ):
            raise ConfigError(
                f"an int8 KV cache cannot hold latents, or heads of more than {_MAX_INT8_HEAD_DIM} "
                "values. Leave out --kv-cache-dtype"
            )
        return [(g.num_layers, g.num_kv_heads, g.key_dim, not g.value_dim) for g in layout.groups]

    def close(self) -> None:
        self._machine.close()
        self._pack.seats.close()

    def fill_blocks(self, blocks: Sequence[int], value: float) -> None:
        self._cache.fill(list(blocks), value)

    def seat_adapter(self, seat: int, adapter: Adapter) -> None:
        self._pack.seats.put(seat, adapter)

    def upload(self, step: Step, *, overlapped: bool = False) -> None:
        self._pack.seats.assign(step.adapter_seats)
        self._launcher.step += 1
        for meta in step.passes.values():
            groups = range(len(meta.cache_slots))
            meta.device = [_native.Pass(meta, group, self._block_size) for group in groups]
            meta.ids_remove_padding = self._ids.take(meta.token_ids.shape, self._launcher.step)
            self.feed(meta)
        if len(step.block_copies):
            self._cache.copy(step.block_copies)

    def feed(self, meta: ForwardMeta) -> None:
        view(meta.ids_remove_padding)[:] = self._feed.token_ids(meta)

    def gather_rows(self, hidden: Tensor, output: Output) -> Tensor:
        states = view(hidden)
        if output.lengths is not None:
            runs = zip(output.rows, output.rows + output.lengths, strict=True)
            return wrap(np.stack([states[np.arange(*run)].mean(axis=0) for run in runs]))
        rows = self._rows.take((len(output.rows), states.shape[1]), self._launcher.step)
        states.take(output.rows, 0, view(rows))
        return rows

    def sample(self, logits: Tensor, output: Output) -> Samples:
        assert output.sampling
        rows, top = len(output.rows), output.sampling.num_logprobs
        samples = Samples(np.empty(rows, np.int32))
        if top is not None:
            samples.logprobs, samples.ranks = np.zeros(rows, np.float32), np.ones(rows, np.int32)
            samples.top_tokens = np.zeros((rows, top), np.int32)
            samples.top_logprobs = np.zeros((rows, top), np.float32)
        _native.sample(self._machine, view(logits), output.sampling, samples)
        self._feed.keep(output, samples)
        return samples

    def read_samples(self, handle: Samples) -> Samples:
        return handle

    def to_host(self, x: Tensor) -> Floats:
        return view(x).copy()

    def from_host(self, x: Floats) -> Tensor:
        return wrap(np.array(x, np.float32, order="C"))
