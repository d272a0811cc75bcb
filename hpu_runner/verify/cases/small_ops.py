"""The small ops that large ones are composed of, each on its own."""

from __future__ import annotations

from functools import partial
from typing import get_args

import numpy as np

from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.formats import Scales
from hpu_runner.ops.specs import (
    Activation,
    AttendSpec,
    ClampedGate,
    ExpertGroups,
    MlpSpec,
    Projection,
    Rotary,
    RouteSpec,
    Span,
)
from hpu_runner.verify.bench import Bench, Case, Results

_HIDDEN = 168
_HEAD = 28
_TOKENS = (1, 5, 70)  # a back end may have one kernel for a few rows and another for many
_EXPERTS = 6


def _linear(bench: Bench, *, bias: bool = False, scales: bool = False) -> Results:
    spec = bench.projection(75, _HIDDEN, bias=bias)
    if scales:  # powers of two, so that the weights stay exact
        codes = bench.random.integers(-127, 128, spec.shape, np.int8)
        factors = np.float32(2) ** (np.arange(75, dtype=np.float32)[:, None] % 3 - 11)
        spec = Projection(codes, scales=Scales(factors, np.zeros(spec.shape[1], np.int32)))
    linear = bench.backend.linear(spec)
    for tokens in _TOKENS:
        yield f"{tokens} tokens", bench.read(linear(bench.activations(tokens, _HIDDEN)))


def _head_linear(bench: Bench) -> Results:
    weights = bench.projection(_HIDDEN // _HEAD * 37, _HEAD).weight.reshape(-1, 37, _HEAD)
    linear = bench.backend.head_linear(weights)
    for tokens in _TOKENS:
        yield f"{tokens} tokens", bench.read(linear(bench.activations(tokens, _HIDDEN)))


def _activation(bench: Bench) -> Results:
    for name in get_args(Activation):
        x = bench.activations(70, _HIDDEN + 1)
        yield name, bench.read(bench.backend.activation(name)(x))
        yield "its input", bench.read(x)


def _multiply(bench: Bench) -> Results:
    for tokens in _TOKENS:
        x, y = (bench.activations(tokens, _HIDDEN + 1) for _ in range(2))
        yield "product", bench.read(bench.backend.multiply(x, y))
        yield "its inputs", np.stack([bench.read(x), bench.read(y)])


def _scale(bench: Bench) -> Results:
    x = bench.activations(_TOKENS[-1], _HIDDEN + 1)
    for factor in (33.9, 0.22):  # at one shape, so that a recipe cannot keep the first
        yield "scaled", bench.read(bench.backend.scale(factor)(x))
    yield "its input", bench.read(x)


def _clamped_gate(bench: Bench) -> Results:
    gate = bench.backend.clamped_gate(ClampedGate(limit=1.25, slope=1.702))
    for tokens in _TOKENS:
        x, y = (bench.activations(tokens, _HIDDEN + 1) for _ in range(2))
        yield "gated", bench.read(gate(x, y))
        yield "its inputs", np.stack([bench.read(x), bench.read(y)])


def _head_norm(bench: Bench) -> Results:
    for centered in (False, True):
        norm = bench.backend.head_norm(bench.norm(_HEAD, centered=centered, bias=centered))
        for tokens in _TOKENS:
            x = bench.activations(tokens, _HIDDEN, mean=0.5)
            yield "LayerNorm" if centered else "RMS norm", bench.read(norm(x))
            yield "its input", bench.read(x)


def _rotate(bench: Bench, *, interleaved: bool, unrotated: int = 0) -> Results:
    angles = bench.values(bench.limits.max_model_len, (_HEAD - unrotated) // 2, scale=3)
    rotate = bench.backend.rotate(Rotary(np.cos(angles), np.sin(angles), interleaved, unrotated))
    bench.allocate_cache(CacheLayout.uniform(1, 1, 64))
    meta = bench.upload([(0, 0, 9), (1, 7, 12)], [(2, 30, 1)])
    for width in (_HEAD, _HIDDEN):
        x = bench.activations(meta.shape.tokens, width)
        yield "rotated", bench.read(rotate(x, meta), meta)
        yield "its input", bench.read(x)


def _attend(bench: Bench, *, position_bias: bool) -> Results:
    bias = bench.values(6, 2 * 6 + 1) if position_bias else None
    attend = bench.backend.attend(
        AttendSpec(
            num_heads=6,
            num_kv_heads=2,
            head_dim=_HEAD,
            scale=0.2,
            cache_layer=1,
            position_bias=bias,
        )
    )
    bench.allocate_cache(CacheLayout.uniform(2, 2, _HEAD))
    z = bench.limits.block_size
    for prefill, decode in (
        ([(0, 0, z + 3), (1, 0, 1)], []),
        ([(0, z + 3, z + 20), (2, 0, 2 * z)], [(1, 1, 1)]),
        ([], [(2, 2 * z, 1), (0, 2 * z + 23, 1), (1, 2, 1)]),
    ):
        meta = bench.upload(prefill, decode)
        q, k, v = (bench.activations(meta.shape.tokens, n * _HEAD) for n in (6, 2, 2))
        yield "attended", bench.read(attend(q, k, v, meta), meta)
        yield "its inputs", np.hstack([bench.read(x) for x in (q, k, v)])


def _write_cache(bench: Bench) -> Results:
    write = bench.backend.write_cache(1)
    attend = bench.backend.attend(
        AttendSpec(
            num_heads=2, num_kv_heads=2, head_dim=_HEAD, scale=0.2, cache_layer=1, span=Span.SOURCE
        )
    )
    bench.allocate_cache(CacheLayout.uniform(2, 2, _HEAD))
    bench.source_lens[:2] = 21, 3
    meta = bench.upload([(0, 0, 21), (1, 0, 3)])
    keys, values = (bench.activations(meta.shape.tokens, 2 * _HEAD) for _ in range(2))
    write(keys, values, meta)
    meta = bench.upload([(0, 21, 4)], [(1, 3, 1)])
    queries = bench.activations(meta.shape.tokens, 2 * _HEAD)
    yield "read back", bench.read(attend(queries, None, None, meta), meta)


def _route(bench: Bench) -> Results:
    for normalize, bias in ((True, None), (False, bench.values(_EXPERTS, scale=0.1))):
        router = bench.projection(_EXPERTS, _HIDDEN).weight
        spec = RouteSpec(router=router, top_k=2, normalize=normalize, routing_bias=bias)
        route = bench.backend.route(spec)
        for tokens in _TOKENS:
            yield "weights", bench.read(route(bench.activations(tokens, _HIDDEN)))


def _route_in_groups(bench: Bench, *, sigmoid: bool) -> Results:
    spec = RouteSpec(
        router=bench.projection(20, _HIDDEN).weight,
        top_k=3,
        normalize=sigmoid,
        scoring="sigmoid" if sigmoid else "softmax",
        logit_bias=bench.values(20, scale=0.5),
        routing_bias=bench.values(20, scale=0.1) - 1 if sigmoid else None,
        groups=ExpertGroups(5, 2, 2 if sigmoid else 1),
        weight_scale=2.5,
    )
    route = bench.backend.route(spec)
    for tokens in _TOKENS:
        yield "weights", bench.read(route(bench.activations(tokens, _HIDDEN)))


def _weigh(bench: Bench) -> Results:
    weigh = bench.backend.weigh(4)
    for tokens in _TOKENS:
        x, weights = bench.activations(tokens, _HIDDEN + 1), bench.activations(tokens, _EXPERTS)
        yield "weighed", bench.read(weigh(x, weights))


def _mix_experts(bench: Bench) -> Results:
    """Experts with biases and no gate, under weights that no softmax would give."""
    experts = [
        MlpSpec(bench.projection(52, _HIDDEN, bias=True), bench.projection(_HIDDEN, 52, bias=True))
        for _ in range(3)
    ]
    mix = bench.backend.mix_experts(experts, 2)
    for tokens in _TOKENS:
        weights = bench.values(tokens, _EXPERTS)
        weights[weights < -0.5] = 0
        x = bench.activations(tokens, _HIDDEN)
        yield f"{tokens} tokens", bench.read(mix(x, bench.backend.from_host(weights)))


CASES = (
    Case("linear", _linear, 2),
    Case("linear: bias", partial(_linear, bias=True), 3),
    Case("linear: scales", partial(_linear, scales=True), 2),
    Case("head linear", _head_linear, 2),
    Case("activation", _activation, 1, has_matrices=False),
    Case("multiply", _multiply, 1, has_matrices=False),
    Case("scale", _scale, 2, has_matrices=False),
    Case("clamped gate", _clamped_gate, 4, has_matrices=False),
    Case("head norm", _head_norm, 4, has_matrices=False),
    Case("rotate", partial(_rotate, interleaved=False), 3, has_matrices=False),
    Case("rotate: pairs", partial(_rotate, interleaved=True), 3, has_matrices=False),
    Case("rotate: part", partial(_rotate, interleaved=False, unrotated=6), 3, has_matrices=False),
    Case("attend", partial(_attend, position_bias=False), 4, has_matrices=False),
    Case("attend: position bias", partial(_attend, position_bias=True), 4, has_matrices=False),
    Case("write cache", _write_cache, 4, has_matrices=False),
    Case("route", _route, 2, has_matrices=False),
    Case("route: groups", partial(_route_in_groups, sigmoid=False), 2, has_matrices=False),
    Case("route: sigmoid, groups", partial(_route_in_groups, sigmoid=True), 2, has_matrices=False),
    Case("weigh", _weigh, 1, has_matrices=False),
    Case("mix experts", _mix_experts, 7),
)
