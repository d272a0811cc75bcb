"""The op contract, assembled from the vendor's fused ops and the plugin's ordinary kernels."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import paddle
from paddle import Tensor

from hpu_runner.errors import ConfigError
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
from hpu_runner.ops.groups import Group
from hpu_runner.ops.hpu import collectives, layers
from hpu_runner.ops.hpu.activations import activate, clamped_gate
from hpu_runner.ops.hpu.attend import Attend, Rotate, WriteCache
from hpu_runner.ops.hpu.attention import FusedAttention
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Device, Packet
from hpu_runner.ops.hpu.experts import FusedExperts, RoutedExperts
from hpu_runner.ops.hpu.fp8_experts import Fp8Experts
from hpu_runner.ops.hpu.heads import head_linear, join_heads
from hpu_runner.ops.hpu.inputs import PassInputs
from hpu_runner.ops.hpu.lora import Seats
from hpu_runner.ops.hpu.memory import RECIPES_SHARE, StepMemory, card_memory
from hpu_runner.ops.hpu.nan_guard import agree_on_guard, without_nan
from hpu_runner.ops.hpu.options import check_options
from hpu_runner.ops.hpu.qkv import rotary_table
from hpu_runner.ops.hpu.routing import Route
from hpu_runner.ops.hpu.rows import Gather, Pool
from hpu_runner.ops.hpu.sampler import Report, Sampling, TokenFeed
from hpu_runner.ops.hpu.stacked_experts import StackedExperts
from hpu_runner.ops.hpu.workspace import CheckedVendor
from hpu_runner.ops.lora import Adapter

_SERVED = (CacheNeed.WINDOW, CacheNeed.LATENT)


class _ReadsInputs(Protocol):
    """An op that needs inputs in the step's upload. Ops of one `kind` need the same."""

    @property
    def kind(self) -> Hashable: ...

    def request(self, inputs: PassInputs) -> object: ...


_Op = TypeVar("_Op", bound=_ReadsInputs)
# The options that `Route` has, and the router within the vendor's experts lacks.
_ROUTING_OPTIONS = frozenset({"scoring", "logit_bias", "groups", "weight_scale"})


class _OutputInputs(NamedTuple):
    """An output's share of the step's upload."""

    gather: Gather | Pool
    sampling: Sampling | None


class HpuBackend(ComposingBackend):
    """A Gaudi. `vendor` is the module of fused ops, and `place` the card that they run on."""

    compiles_shapes = has_fp8 = True
    ridge_rows = 40  # by the simulator, for an 8B model at 1,000 positions
    least_layer_bytes = 250 * 2**20  # likewise: a small model waits for its launches
    fused_options = frozenset(
        {"bias", "scales", "lora", "gate", "activation", "routing_bias", "first_expert"}
        | {"cache_group", "span", "position_bias", "rotary", "interleaved", "unrotated"}
        | {"query_norm", "key_norm", "window", "soft_cap", "sinks"}
        | {"fp8", "cache_maxima"}
    )

    def __init__(self, options: BackendOptions, place: paddle.CustomPlace, vendor: Any) -> None:
        check_options(options)
        super().__init__(options)
        self._device = Device(place, vendor)
        self._cache = Cache(self._device, options.limits, is_fp8=options.cache_dtype == "fp8")
        self._feed = TokenFeed(self._device, options.limits)
        self._seats = Seats(self._device, options.lora)
        self._total_memory, self._step_memory = card_memory(place), StepMemory(options.limits)
        self._summing: dict[Group, None] = {}  # the groups whose ranks add up their results
        self._readers: dict[Hashable, _ReadsInputs] = {}  # one op of each kind
        self._has_source = False
        self._rotaries = weakref.WeakKeyDictionary[specs.Rotary, Tensor]()
        self._rotate_ops = weakref.WeakKeyDictionary[specs.Rotary, Rotate]()

    def beside(self, options: BackendOptions) -> HpuBackend:
        other = self._another(options)
        other._feed = self._feed
        return other

    def _another(self, options: BackendOptions) -> HpuBackend:
        return HpuBackend(options, self._device.place, self._device.vendor)

    def embedding(self, spec: specs.EmbeddingSpec) -> Embedding:
        self._step_memory.note_vocabulary(len(spec.tokens))
        return self._reading(layers.Embedding(self._device, spec))

    def add_norm(self, spec: specs.NormSpec) -> AddNorm:
        return layers.Norm(self._device, spec)

    def head_norm(self, spec: specs.NormSpec) -> RowOp:
        return layers.head_norm(self._device, spec)

    def linear(self, spec: specs.Projection) -> RowOp:
        self._step_memory.note_width(spec.shape[0])
        return self._seats.linear(layers.Linear(self._device, spec), spec)

    def head_linear(self, weights: specs.Weights) -> RowOp:
        self._step_memory.note_width(len(weights) * max(weights.shape[1:]))
        return head_linear(self._device, weights)

    def join_heads(self, heads: int) -> PairOp:
        return partial(join_heads, heads)

    def head(self, spec: specs.Projection) -> RowOp:
        self._step_memory.note_vocabulary(spec.shape[0])
        return layers.head(self._device, spec)

    def activation(self, name: specs.Activation) -> RowOp:
        return partial(activate, self._device, name)

    def scale(self, factor: float) -> RowOp:
        return lambda x: paddle.scale(x, factor)

    def clamped_gate(self, spec: specs.ClampedGate) -> PairOp:
        return partial(clamped_gate, self._device, spec)

    def rotate(self, spec: specs.Rotary) -> PassOp:
        if spec not in self._rotate_ops:
            self._rotate_ops[spec] = self._reading(Rotate(self._device, spec))
        return self._rotate_ops[spec]

    def write_cache(self, layer: int, group: int = 0) -> WriteOp:
        return self._reading(WriteCache(self._cache, layer, group))

    def attend(self, spec: specs.AttendSpec) -> AttendOp:
        self._note_attention(spec, fused=False)
        return self._reading(Attend(spec, self._cache))

    def route(self, spec: specs.RouteSpec) -> RowOp:
        self._step_memory.note_width(spec.top_k * len(spec.router))
        return Route(self._device, spec)

    def weigh(self, column: int) -> PairOp:
        return layers.weigh(self._device, column)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return paddle.add(x, y)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        product: Tensor = paddle.multiply(x, y)
        return product

    def attention(self, spec: specs.AttentionSpec) -> PassOp:
        if not self._fuses(spec) or (spec.output.lora and not FusedAttention.takes(spec)):
            return super().attention(spec)
        self._note_attention(spec, fused=True)
        if FusedAttention.takes(spec):
            fused = self._reading(FusedAttention(spec, self._cache, self._rotary(spec)))
            return self._seats.attention(fused, spec)
        device, project = self._device, self.qkv(spec)
        attend = self._reading(Attend(spec, self._cache, layers.Linear(device, spec.output)))
        return lambda x, meta: attend(*project(without_nan(device, x), meta), meta)

    def mlp(self, spec: specs.MlpSpec) -> RowOp:
        if not (self._fuses(spec) and layers.is_swiglu(spec)):
            return super().mlp(spec)
        self._step_memory.note_width(spec.up.shape[0])
        return self._seats.mlp(layers.FusedMlp(self._device, spec), spec)

    def experts(self, spec: specs.ExpertsSpec) -> RowOp:
        if not spec.experts:
            raise ConfigError("on a Gaudi every rank must hold an expert; use fewer ranks")
        unfused, first = specs.options_in_use(spec) - self.fused_options, spec.experts[0]
        if first.clamp and unfused - _ROUTING_OPTIONS == {"clamp"}:
            mix = StackedExperts(self._device, spec, self.clamped_gate(first.clamp))
            self._step_memory.note_width(len(spec.experts) * first.up.shape[0])
            self._step_memory.note_bytes(mix.most_copied)
            route = self.route(spec)
            return lambda x: mix(x, route(x))
        if not self._fuses_experts(spec):
            return super().experts(spec)
        self._step_memory.note_width(spec.top_k * first.up.shape[0])
        if first.up.fp8:
            return Fp8Experts(self._device, spec, fused_router=not unfused)
        return (RoutedExperts if unfused else FusedExperts)(self._device, spec)

    def takes_fp8(self, spec: specs.AttentionSpec | specs.MlpSpec | specs.ExpertsSpec) -> bool:
        """Only the fused ops have scales."""
        if isinstance(spec, specs.ExpertsSpec):
            return self._fuses_experts(spec)
        if isinstance(spec, specs.MlpSpec):
            return self._fuses(spec) and layers.is_swiglu(spec)
        fused = self._fuses(spec) and FusedAttention.takes(spec)
        return fused and FusedAttention.has_fused_decode(spec)

    def all_reduce(self, group: Group) -> RowOp:
        self._summing[group] = None
        return collectives.all_reduce(group)

    def across_ranks(self, op: RowOp, data: Group, world: Group) -> RowOp:
        self._step_memory.copies, self._summing[world] = data.size, None
        return collectives.across_ranks(op, data, world)

    def gather_vocab(self, group: Group, vocab_size: int) -> RowOp:
        self._step_memory.note_vocabulary(vocab_size)
        return collectives.gather_vocab(self._device, group, vocab_size)

    def block_bytes(self, layout: CacheLayout) -> int:
        layout.require_served("hpu", self.options.dtype, _SERVED)
        if self._cache.is_fp8 and not layout.groups[0].value_dim:
            raise ConfigError("a Gaudi cannot keep latents in FP8. Leave out --kv-cache-dtype")
        return layout.block_bytes(self.options.limits.block_size, self.options.cache_dtype)

    def free_memory(self) -> int:
        card = self._device.place.get_device_id()
        used: int = paddle.base.core.device_memory_stat_current_value("Allocated", card)
        return int(self._total_memory * (1 - RECIPES_SHARE)) - used - self._step_memory.total

    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        layout.require_served("hpu", self.options.dtype, _SERVED)
        if num_blocks:  # and not when one rank closes
            agree_on_guard(self._device, self._summing)
            for group in self._summing:
                group.check_links(self._device.upload)
        self._cache.allocate(layout, num_blocks)

    def fill_blocks(self, blocks: Sequence[int], value: float) -> None:
        self._cache.fill(blocks, value)

    def seat_adapter(self, seat: int, adapter: Adapter) -> None:
        self._seats.put(seat, adapter)

    def upload(self, step: Step, *, overlapped: bool = False) -> None:
        packet, most_rows = Packet(self._device), self.options.limits.max_output_rows
        passes = list(step.passes.values())
        for meta in passes:
            token_ids = self._feed.request(packet, meta)
            meta.device = PassInputs(meta, packet, self._cache, self._has_source, token_ids)
            for op in self._readers.values():
                op.request(meta.device)
        for output in step.outputs:
            output.device = _OutputInputs(
                Gather(packet, output.rows, most_rows)
                if output.lengths is None
                else Pool(packet, output.rows, output.lengths, most_rows),
                self._sampling(packet, output),
            )
        self._seats.request(packet, step.adapter_seats)
        copies = self._cache.request_copies(packet, step.block_copies)

        packet.send(blocking=not overlapped)

        self._cache.copy(copies)
        for meta in () if step.chained else passes:
            self.feed(meta)

    def feed(self, meta: ForwardMeta) -> None:
        meta.ids_remove_padding = meta.device.token_ids()

    def gather_rows(self, hidden: Tensor, output: Output) -> Tensor:
        inputs: _OutputInputs = output.device
        return inputs.gather(hidden)

    def sample(self, logits: Tensor, output: Output) -> Report:
        sampling: Sampling | None = output.device.sampling
        if sampling is None:
            packet = Packet(self._device)
            sampling = self._sampling(packet, output)
            packet.send(blocking=False)
        assert sampling
        return sampling.run(logits)

    def read_samples(self, handle: Report) -> Samples:
        return handle.read(self._device)

    def to_host(self, x: Tensor) -> Floats:
        return self._device.fetch(x)

    def from_host(self, x: Floats) -> Tensor:
        return self._device.weight(x)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        device, vendor = self._device, self._device.vendor
        device.vendor = CheckedVendor(device)
        try:
            yield
        finally:
            device.vendor = vendor

    def synchronize(self) -> None:
        self._device.wait()

    def _fuses_experts(self, spec: specs.ExpertsSpec) -> bool:
        plain = all(layers.is_swiglu(mlp) and mlp.down.bias is None for mlp in spec.experts)
        return plain and specs.options_in_use(spec) - self.fused_options <= _ROUTING_OPTIONS

    def _sampling(self, packet: Packet, output: Output) -> Sampling | None:
        if not output.sampling:
            return None
        keep = self._feed.keeper(packet, output) if output.feeds else None
        return Sampling(packet, output.sampling, keep)

    def _note_attention(self, spec: specs.AttendSpec, *, fused: bool) -> None:
        in_fp8 = isinstance(spec, specs.AttentionSpec) and spec.output.fp8 is not None
        self._step_memory.note_attention(spec, fused=fused, in_fp8=in_fp8)
        self._has_source |= spec.span is specs.Span.SOURCE

    def _reading(self, op: _Op) -> _Op:
        self._readers[op.kind] = op
        return op

    def _rotary(self, spec: specs.AttentionSpec) -> Tensor:
        sizes = (self.options.limits.max_model_len, spec.head_dim)
        if spec.rotary is None:
            return self._device.constant(("unrotated", *sizes), lambda: rotary_table(None, *sizes))
        if spec.rotary not in self._rotaries:
            self._rotaries[spec.rotary] = self._device.put(rotary_table(spec.rotary, *sizes))
        return self._rotaries[spec.rotary]
