"""The ops that read no cache. Sizes are no multiple of a vector's, to reach the remainder code."""

from __future__ import annotations

from functools import partial
from typing import get_args

import numpy as np

from hpu_runner.forward_meta.step import FORWARD, Output, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.groups import Group
from hpu_runner.ops.specs import (
    Activation,
    ClampedGate,
    EmbeddingSpec,
    ExpertGroups,
    ExpertsSpec,
    MlpSpec,
)
from hpu_runner.verify.bench import VOCAB, Bench, Case, Results

_HIDDEN = 200
_WIDTH = 328
_TOKENS = (1, 5, 70)  # a back end may have one kernel for a few rows and another for many


def _token_counts(bench: Bench) -> list[int]:
    return [tokens + 3 * bench.padded for tokens in _TOKENS]


def _embedding(bench: Bench, *, learned: bool = False, shard: bool = False) -> Results:
    spec = EmbeddingSpec(
        tokens=bench.values(VOCAB // 2 if shard else VOCAB, _HIDDEN),
        first_token=VOCAB // 4 if shard else 0,
        vocab_size=VOCAB,
        positions=bench.values(bench.limits.max_model_len, _HIDDEN) if learned else None,
        token_types=bench.values(2, _HIDDEN) if learned else None,
    )
    embed = bench.backend.embedding(spec)
    bench.allocate_cache(CacheLayout.uniform(1, 1, 64))
    for typed in (False, True):
        meta = bench.meta([(0, 0, 9), (1, 7, 12)], [(2, 30, 1)])
        meta.token_types = meta.token_ids % 2 if typed else None
        bench.backend.upload(Step({FORWARD: meta}))
        yield "tokens", bench.read(embed(meta.ids_remove_padding, meta), meta)
    yield "tied head", bench.read(embed.tied_head()(bench.activations(3, _HIDDEN)))


def _norm(bench: Bench, *, centered: bool, bias: bool) -> Results:
    norm = bench.backend.add_norm(bench.norm(_HIDDEN, centered=centered, bias=bias))
    for tokens in _token_counts(bench):
        x, residual = (bench.activations(tokens, _HIDDEN, mean=0.5) for _ in range(2))
        for results in (norm(x), norm(x, residual)):
            yield "norm", bench.read(results[0])
            yield "residual", bench.read(results[1])
        yield "its inputs", np.stack([bench.read(x), bench.read(residual)])


def _add(bench: Bench) -> Results:
    for tokens in _token_counts(bench):
        x, y = (bench.activations(tokens, _HIDDEN) for _ in range(2))
        yield "sum", bench.read(bench.backend.add(x, y))
        yield "its inputs", np.stack([bench.read(x), bench.read(y)])


def _mlp_spec(
    bench: Bench, activation: Activation, *, gated: bool, bias: bool = False, outputs: int = _HIDDEN
) -> MlpSpec:
    return MlpSpec(
        up=bench.projection(_WIDTH, _HIDDEN, bias=bias),
        down=bench.projection(outputs, _WIDTH, bias=bias),
        gate=bench.projection(_WIDTH, _HIDDEN, bias=bias) if gated else None,
        activation=activation,
    )


def _mlp(
    bench: Bench, activation: Activation, *, gated: bool, bias: bool = False, outputs: int = _HIDDEN
) -> Results:
    mlp = bench.backend.mlp(_mlp_spec(bench, activation, gated=gated, bias=bias, outputs=outputs))
    for tokens in _token_counts(bench):
        x = bench.activations(tokens, _HIDDEN)
        yield f"{tokens} tokens", bench.read(mlp(x))
        yield "its input", bench.read(x)


def _experts(bench: Bench, *, normalize: bool, biased: bool, held: range) -> Results:
    spec = ExpertsSpec(
        router=bench.projection(6, _HIDDEN).weight,
        experts=[_mlp_spec(bench, "silu", gated=True) for _ in held],
        top_k=2,
        normalize=normalize,
        first_expert=held.start,
        routing_bias=bench.values(6, scale=0.1) if biased else None,
    )
    experts = bench.backend.experts(spec)
    for tokens in _token_counts(bench):
        yield f"{tokens} tokens", bench.read(experts(bench.activations(tokens, _HIDDEN)))


def _grouped_experts(bench: Bench) -> Results:
    spec = ExpertsSpec(
        router=bench.projection(8, _HIDDEN).weight,
        experts=[_mlp_spec(bench, "silu", gated=True) for _ in range(5)],
        first_expert=1,
        top_k=3,
        normalize=True,
        scoring="sigmoid",
        routing_bias=bench.values(8, scale=0.1),
        groups=ExpertGroups(4, 2, 2),
        weight_scale=2.5,
    )
    experts = bench.backend.experts(spec)
    for tokens in _token_counts(bench):
        yield f"{tokens} tokens", bench.read(experts(bench.activations(tokens, _HIDDEN)))


def _clamped_experts(bench: Bench) -> Results:
    """Enough of them that a back end may treat one or two tokens in a way of its own."""
    linear, clamp = partial(bench.projection, bias=True), ClampedGate(limit=1.25, slope=1.702)
    mlps = [
        MlpSpec(linear(52, _HIDDEN), linear(_HIDDEN, 52), linear(52, _HIDDEN), clamp=clamp)
        for _ in range(13)
    ]
    spec = ExpertsSpec(
        router=bench.projection(15, _HIDDEN).weight,
        experts=mlps,
        first_expert=1,
        top_k=2,
        normalize=True,
        logit_bias=bench.values(15, scale=0.5),
    )
    experts = bench.backend.experts(spec)
    for tokens in (2, *_token_counts(bench)):
        yield f"{tokens} tokens", bench.read(experts(bench.activations(tokens, _HIDDEN)))


def _head(bench: Bench, *, bias: bool) -> Results:
    head = bench.backend.head(bench.projection(VOCAB + 3, _HIDDEN, bias=bias))
    for rows in (1, bench.limits.max_output_rows):
        yield f"{rows} rows", bench.read(head(bench.activations(rows, _HIDDEN)))


def _rows(bench: Bench) -> Results:
    bench.allocate_cache(CacheLayout.uniform(1, 1, 64))
    meta = bench.meta([(0, 0, 9), (1, 0, 1), (2, 0, 30)])
    outputs = [bench.output([8, 9, 39]), bench.output([7, 3, 3, 0, 20])]
    pooled = Output(
        bench.pad([0, 9, 10, 10], 0), kind="values", lengths=bench.pad([9, 1, 30, 1], 1)
    )
    bench.backend.upload(Step({FORWARD: meta}, [*outputs, pooled]))
    hidden = bench.activations(meta.shape.tokens, _HIDDEN)
    for output in outputs:
        yield "gathered", bench.read(bench.backend.gather_rows(hidden, output))
    yield "pooled", bench.read(bench.backend.gather_rows(hidden, pooled))


def _collectives(bench: Bench) -> Results:
    """In a group of one, which leaves the slicing and trimming around the exchange."""
    backend, alone = bench.backend, Group()
    mlp = backend.mlp(_mlp_spec(bench, "silu", gated=True))
    head = backend.head(bench.projection(VOCAB, _HIDDEN))
    x = bench.activations(5, _HIDDEN)
    yield "across_ranks", bench.read(backend.across_ranks(mlp, alone, alone)(x))
    yield "gather_vocab", bench.read(backend.gather_vocab(alone, VOCAB - 3)(head(x)))
    yield "all_reduce", bench.read(backend.all_reduce(alone)(x))


CASES = (
    Case("embedding", _embedding, 2),
    Case("embedding: positions, token types", partial(_embedding, learned=True), 3),
    Case("embedding: one rank's share", partial(_embedding, shard=True), 2),
    Case("RMS norm", partial(_norm, centered=False, bias=False), 3, has_matrices=False),
    Case("RMS norm: bias", partial(_norm, centered=False, bias=True), 4, has_matrices=False),
    Case("LayerNorm", partial(_norm, centered=True, bias=False), 4, has_matrices=False),
    Case("LayerNorm: bias", partial(_norm, centered=True, bias=True), 5, has_matrices=False),
    Case("add", _add, 1, has_matrices=False),
    *(
        Case(f"MLP: gated {activation}", partial(_mlp, activation=activation, gated=True), 5)
        for activation in ("silu", "gelu_tanh")
    ),
    Case("MLP: gated, biases", partial(_mlp, activation="silu", gated=True, bias=True), 7),
    *(
        Case(f"MLP: {name}, biases", partial(_mlp, activation=name, gated=False, bias=True), 5)
        for name in get_args(Activation)
    ),
    Case("MLP: narrow output", partial(_mlp, activation="silu", gated=True, outputs=50), 5),
    Case("experts", partial(_experts, normalize=True, biased=False, held=range(6)), 7),
    Case(
        "experts: routing bias, one rank's share",
        partial(_experts, normalize=False, biased=True, held=range(2, 5)),
        7,
    ),
    Case("experts: sigmoid, groups, one rank's share", _grouped_experts, 7),
    Case("experts: clamped gate, biases, one rank's share", _clamped_experts, 11),
    Case("head", partial(_head, bias=False), 2),
    Case("head: bias", partial(_head, bias=True), 3),
    Case("gather and pool rows", _rows, 2, has_matrices=False),
    Case("collectives, in a group of one", _collectives, 5),
)
