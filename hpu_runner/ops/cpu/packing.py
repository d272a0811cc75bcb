"""From specs to native ops, which own packed copies of the weights."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops import specs
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.cpu.codes import are_alike, layout_of
from hpu_runner.ops.cpu.lora import Seats
from hpu_runner.ops.specs import Projection, Weights


class Packer:
    """Makes the native ops that have weights."""

    def __init__(
        self, machine: _native.Machine, cache: _native.KvCache, options: BackendOptions
    ) -> None:
        self._machine, self._cache = machine, cache
        self._options = options
        self._format = _native.Format[options.weight_dtype]
        self.head_format = _native.Format[options.head_dtype]
        self._unquantized = _native.Format[options.dtype]
        self._rotaries: WeakKeyDictionary[specs.Rotary, _native.Rotary] = WeakKeyDictionary()
        self.seats = Seats(options)

    def can_join(self, spec: object) -> bool:
        """Whether the projections of `spec` that share an input can be packed as one."""
        if self._options.quantization:
            return True
        if isinstance(spec, specs.AttentionSpec):
            return are_alike(_projections_of_input(spec))
        if isinstance(spec, specs.MlpSpec):
            return not spec.gate or are_alike([spec.gate, spec.up])
        return not isinstance(spec, Sequence) or all(map(self.can_join, spec))

    def linear(
        self,
        parts: Sequence[Projection],
        activation: str = "none",
        *,
        gated: bool = False,
        clamp: specs.ClampedGate | None = None,
        format: _native.Format | None = None,
    ) -> _native.Linear:
        bias = None
        if any(part.bias is not None for part in parts):
            bias = np.concatenate(
                [np.zeros(p.shape[0]) if p.bias is None else _floats(p.bias) for p in parts]
            )
        layout = layout_of(parts[0], self._options)
        linear = _native.Linear(
            self._machine,
            layout.format if layout else self._format if format is None else format,
            [layout.arrange(part) if layout else _stored(part.widened()) for part in parts],
            _floats(bias),
            _native.Activation[activation],
            gated,
            clamp or (0.0, 0.0),
            layout.codebook() if layout else None,
        )
        self.seats.attach(linear, parts)
        for part in parts:
            _release_pages(part.weight)
        return linear

    def embedding(self, spec: specs.EmbeddingSpec, tokens: _native.Linear) -> _native.Embedding:
        positions, types = (
            None if table is None else self.linear([Projection(table)], format=self._unquantized)
            for table in (spec.positions, spec.token_types)
        )
        return _native.Embedding(tokens, spec.first_token, positions, types)

    def norm(self, spec: specs.NormSpec) -> _native.AddNorm:
        weight, bias = _floats(spec.weight), _floats(spec.bias)
        return _native.AddNorm(self._machine, weight, bias, spec.eps, spec.centered)

    def mlp(self, spec: specs.MlpSpec) -> _native.Mlp:
        parts = [spec.gate, spec.up] if spec.gate else [spec.up]
        up = self.linear(parts, spec.activation, gated=spec.gate is not None, clamp=spec.clamp)
        return _native.Mlp(up, self.linear([spec.down]))

    def head_linear(self, weights: Weights) -> _native.HeadLinear:
        return _native.HeadLinear(self._machine, [self.linear([Projection(w)]) for w in weights])

    def route(self, spec: specs.RouteSpec) -> _native.Route:
        router = self.linear(
            [Projection(spec.router, spec.logit_bias)], format=_native.Format.float32
        )
        return _native.Route(
            router,
            spec.top_k,
            spec.normalize,
            spec.scoring == "sigmoid",
            spec.weight_scale,
            spec.groups or (1, 1, 1),
            _floats(spec.routing_bias),
        )

    def attend(self, spec: specs.AttendSpec) -> _native.Attend:
        return _native.Attend(
            self._cache,
            spec.cache_group,
            spec.cache_layer,
            (spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.latent_dim or 0),
            spec.scale,
            spec.span is specs.Span.CAUSAL,
            spec.window or 0,
            spec.soft_cap or 0,
            _floats(spec.position_bias),
            _floats(spec.sinks),
        )

    def attention(self, spec: specs.AttentionSpec) -> _native.Attention:
        own = spec.key_value
        return _native.Attention(
            self.linear(_projections_of_input(spec)),
            query_norm=self.norm(spec.query_norm) if spec.query_norm else None,
            key_norm=self.norm(own.key_norm) if own and own.key_norm else None,
            rotary=self.rotary(spec.rotary) if spec.rotary else None,
            attend=self.attend(spec),
            output=self.linear([spec.output]),
        )

    def rotary(self, spec: specs.Rotary) -> _native.Rotary:
        if spec not in self._rotaries:
            tables = (spec.cos, spec.sin, spec.interleaved, spec.unrotated)
            self._rotaries[spec] = _native.Rotary(self._machine, *tables)
        return self._rotaries[spec]


def _projections_of_input(spec: specs.AttentionSpec) -> list[Projection]:
    own = spec.key_value
    return [spec.query, own.key, own.value] if own else [spec.query]


def _release_pages(weights: Weights) -> None:
    """A mapped file's pages would otherwise stay resident until a whole block is packed."""
    owner: object = weights
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap):
        owner.obj.madvise(mmap.MADV_DONTNEED)


def _floats(weights: Weights | None) -> Floats:
    return np.ascontiguousarray(() if weights is None else weights, np.float32)


def _stored(weights: Weights) -> Weights:
    return weights.view(np.uint16) if weights.dtype.name == "bfloat16" else weights
