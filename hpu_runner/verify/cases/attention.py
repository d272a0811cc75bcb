"""Attention over several steps, so that each reads what the last ones cached. Z: block size."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.forward_meta.step import FORWARD, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import PassOp
from hpu_runner.ops.specs import (
    AttentionSpec,
    EmbeddingSpec,
    KeyValueSpec,
    LatentAttentionSpec,
    Rotary,
    Span,
)
from hpu_runner.verify.bench import SLOTS, VOCAB, Bench, Case, Results, Run, ints

if TYPE_CHECKING:
    from paddle import Tensor

# Queries and keys, their rotation, the scores, the softmax, the values and the output.
_ROUNDINGS = 6


@dataclass(frozen=True)
class _Layer:
    """On a card, layers whose weights have one shape share recipes, so `hidden` differs."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Literal["halves", "pairs"] | None = None
    norms: bool = False
    biases: bool = False
    position_bias: bool = False
    scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    unrotated: int = 0

    def cache(self, layers: int) -> CacheLayout:
        return CacheLayout.uniform(layers, self.kv_heads, self.head_dim)

    def op(self, bench: Bench, cache_layer: int) -> PassOp:
        return bench.backend.attention(self.spec(bench, cache_layer))

    def key_value(self, bench: Bench) -> KeyValueSpec:
        width = self.kv_heads * self.head_dim
        key, value = (bench.projection(width, self.hidden, bias=self.biases) for _ in range(2))
        return KeyValueSpec(key, value, bench.norm(self.head_dim) if self.norms else None)

    def spec(self, bench: Bench, cache_layer: int, span: Span = Span.CAUSAL) -> AttentionSpec:
        width, scale = self.heads * self.head_dim, self.scale or self.head_dim**-0.5
        gain = 1.0 if self.norms else self.head_dim**-0.5 / scale  # scores of about unit size
        return AttentionSpec(
            query=bench.projection(width, self.hidden, bias=self.biases, gain=gain),
            key_value=self.key_value(bench),
            output=bench.projection(self.hidden, width, bias=self.biases),
            num_heads=self.heads,
            num_kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            scale=scale,
            cache_layer=cache_layer,
            span=span,
            rotary=self._rotary(bench.limits.max_model_len),
            query_norm=bench.norm(self.head_dim) if self.norms else None,
            position_bias=bench.values(self.heads, 2 * 6 + 1) if self.position_bias else None,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=bench.values(self.heads, mean=2.0) if self.sinks else None,
        )

    def _rotary(self, length: int) -> Rotary | None:
        if self.rotary is None:
            return None
        speeds = 100.0 ** -np.linspace(0, 1, (self.head_dim - self.unrotated) // 2)
        angles = (np.arange(length)[:, None] * speeds).astype(np.float32)
        return Rotary(np.cos(angles), np.sin(angles), self.rotary == "pairs", self.unrotated)


@dataclass(frozen=True)
class _LatentLayer(_Layer):
    """`head_dim` counts the rotated channels."""

    query_rank: int | None = None
    latent_dim: int = 80
    plain_dim: int = 40
    value_dim: int = 24

    def cache(self, layers: int) -> CacheLayout:
        return CacheLayout.latent(layers, self.latent_dim + self.head_dim)

    def op(self, bench: Bench, cache_layer: int) -> PassOp:
        return bench.backend.latent_attention(self.latent_spec(bench, cache_layer))

    def latent_spec(self, bench: Bench, cache_layer: int) -> LatentAttentionSpec:
        hidden, heads, rank, biases = self.hidden, self.heads, self.query_rank, self.biases
        size, rotary = self.plain_dim + self.head_dim, self._rotary(bench.limits.max_model_len)
        assert rotary
        return LatentAttentionSpec(
            num_heads=heads,
            scale=size**-0.5,
            cache_layer=cache_layer,
            query_down=bench.projection(rank, hidden, bias=biases) if rank else None,
            query_norm=bench.norm(rank) if rank else None,
            query=bench.projection(heads * size, rank or hidden),
            latent=bench.projection(self.latent_dim + self.head_dim, hidden, bias=biases),
            latent_norm=bench.norm(self.latent_dim),
            key_value=bench.projection(heads * (self.plain_dim + self.value_dim), self.latent_dim),
            output=bench.projection(hidden, heads * self.value_dim, bias=biases),
            rotary=rotary,
        )


def _serving(bench: Bench) -> Iterator[tuple[str, Step]]:
    """Six requests, through every kind of step that an engine schedules."""
    z, blocks = bench.limits.block_size, bench.tables.block_tables[0]
    blocks[[3, 4], 0] = blocks[2, 0]
    yield "prefill", Step({FORWARD: bench.meta([(0, 0, z + 3), (1, 0, 1)])})
    # Requests 3 and 4 read the block that request 2 fills in this very step.
    chunks = [(3, z, 5), (0, z + 3, z + 33), (2, 0, 2 * z)]
    yield "mixed", Step({FORWARD: bench.meta(chunks, [(4, z, 1), (1, 1, 1)])})
    ends = [2 * z + 36, 2, 2 * z, z + 5, z + 1]
    yield (
        "decode",
        Step({FORWARD: bench.meta([], [(slot, end, 1) for slot, end in enumerate(ends)])}),
    )
    # Request 5 takes over from request 3, as a beam does.
    used = (z + 5) // z + 1
    blocks[5, : max(used - 2, 0)] = blocks[3, : max(used - 2, 0)]
    copies = ints(blocks[[3, 5], used - 2 : used].T.tolist())
    meta = bench.meta([], [(5, z + 6, 1), (3, z + 6, 1)])
    yield "block copies", Step({FORWARD: meta}, block_copies=copies)


def _causal(bench: Bench, layer: _Layer) -> Results:
    ops = [layer.op(bench, index) for index in range(2)]
    bench.allocate_cache(layer.cache(2))
    for name, step in _serving(bench):
        bench.backend.upload(step)
        for attention in ops:
            x = bench.activations(step.meta.shape.tokens, layer.hidden)
            yield name, bench.read(attention(x, step.meta), step.meta)


def _drafts(bench: Bench, layer: _Layer) -> Results:
    """Drafts cross into a new block, and the next step overwrites those that were rejected."""
    attention, z = layer.op(bench, 0), bench.limits.block_size
    bench.allocate_cache(layer.cache(1))

    def step(prefill: list[Run], decode: list[Run]) -> Results:
        if bench.padded or bench.backend.compiles_shapes:  # then a row is one query
            decode = [(slot, at + i, 1) for slot, at, count in decode for i in range(count)]
        meta = bench.upload(prefill, decode)
        x = bench.activations(meta.shape.tokens, layer.hidden)
        yield "drafts" if decode else "prefill", bench.read(attention(x, meta), meta)

    yield from step([(0, 0, 2 * z - 1), (1, 0, 3)], [])
    yield from step([], [(0, 2 * z - 1, 5), (1, 3, 1)])
    yield from step([(2, 0, 4)], [(1, 4, 3), (0, 2 * z + 1, 2)])


def _captured(bench: Bench, layer: _Layer) -> Results:
    backend = bench.backend
    embed = backend.embedding(EmbeddingSpec(bench.values(VOCAB, layer.hidden)))
    norm = backend.add_norm(bench.norm(layer.hidden))
    attention = layer.op(bench, 0)

    def forward(ids: Tensor, meta: ForwardMeta) -> Tensor:
        normed, residual = norm(embed(ids, meta))
        return backend.add(attention(normed, meta), residual)

    replay = backend.capture(forward)
    for _ in range(2):  # the second time, every shape is an old one and the cache a new one
        bench.allocate_cache(layer.cache(1))
        for name, step in _serving(bench):
            backend.upload(step)
            yield name, bench.read(replay(step.meta.ids_remove_padding, step.meta), step.meta)


def _two_groups(bench: Bench, layer: _Layer) -> Results:
    """Layer 0 of both groups has the same page, so only their block tables keep them apart."""
    bench.tables.block_tables = bench.tables.block_tables.reshape(2, SLOTS // 2, -1)
    places = ((0, 0), (1, 0), (1, 1))
    specs = (replace(layer.spec(bench, index), cache_group=group) for group, index in places)
    ops = [bench.backend.attention(spec) for spec in specs]
    bench.allocate_cache(CacheLayout(layer.cache(1).groups + layer.cache(2).groups))
    z = bench.limits.block_size
    for name, prefill, decode in (
        ("prefill", [(0, 0, z + 3), (1, 0, 1)], []),
        ("mixed", [(0, z + 3, z + 20), (2, 0, 2 * z)], [(1, 1, 1)]),
        ("decode", [], [(2, 2 * z, 1), (0, 2 * z + 23, 1), (1, 2, 1)]),
    ):
        meta = bench.upload(prefill, decode)
        for attention in ops:
            x = bench.activations(meta.shape.tokens, layer.hidden)
            yield name, bench.read(attention(x, meta), meta)


def _filled(bench: Bench, layer: _Layer) -> Results:
    attention = layer.op(bench, 1)
    bench.allocate_cache(layer.cache(2))
    bench.backend.fill_blocks(bench.tables.block_tables[0, 0].tolist(), 0.25)
    meta = bench.upload([], [(0, 3, 1)])
    x = bench.activations(meta.shape.tokens, layer.hidden)
    yield "decode", bench.read(attention(x, meta), meta)


def _sources(bench: Bench) -> list[int]:
    z = bench.limits.block_size
    lengths = [z + 20, 1, 2 * z]
    bench.source_lens[: len(lengths)] = lengths
    return lengths


def _bidirectional(bench: Bench, layer: _Layer) -> Results:
    ops = [bench.backend.attention(layer.spec(bench, 0, Span.SOURCE)) for _ in range(2)]
    bench.allocate_cache(layer.cache(1))
    meta = bench.meta([(slot, 0, n) for slot, n in enumerate(_sources(bench))], source=True)
    bench.backend.upload(Step({FORWARD: meta}))
    for attention in ops:
        x = bench.activations(meta.shape.tokens, layer.hidden)
        yield "source", bench.read(attention(x, meta), meta)


def _after_a_source(bench: Bench, layer: _Layer) -> Results:
    """One cache layer holds the source's keys for cross-attention, then the decoder's own."""
    backend = bench.backend
    write = backend.cache_writer(layer.key_value(bench), 0)
    own = backend.attention(layer.spec(bench, 0))
    cross_spec = replace(layer, position_bias=False).spec(bench, 0, Span.SOURCE)
    cross = backend.attention(replace(cross_spec, key_value=None))
    bench.allocate_cache(layer.cache(1))
    a, b, c = _sources(bench)
    passes = [
        {
            "encode": bench.meta([(0, 0, a), (1, 0, b)], source=True),
            FORWARD: bench.meta([(0, a, 9), (1, b, 1)]),
        },
        {
            "encode": bench.meta([(2, 0, c)], source=True),
            FORWARD: bench.meta([(2, c, 2)], [(0, a + 9, 1), (1, b + 1, 1)]),
        },
        {FORWARD: bench.meta([], [(2, c + 2, 1), (0, a + 10, 1)])},
    ]
    for step in map(Step, passes):
        backend.upload(step)
        if source := step.passes.get("encode"):
            x = bench.activations(source.shape.tokens, layer.hidden)
            yield "cache_writer", bench.read(write(x, source), source)
        for name, attention in (("self-attention", own), ("cross-attention", cross)):
            x = bench.activations(step.meta.shape.tokens, layer.hidden)
            yield name, bench.read(attention(x, step.meta), step.meta)


_GROUPED = _Layer(128, 4, 2, 128, rotary="halves")
_PLAIN = _Layer(136, 2, 2, 64, biases=True)
_BIASED = _Layer(144, 3, 3, 32, position_bias=True, scale=1.0)
_LATENT = _LatentLayer(184, 7, 1, 12, "pairs")

CASES = tuple(
    Case(
        f"attention: {name}",
        partial(run, layer=layer),
        _ROUNDINGS,
        has_keys_and_values=not isinstance(layer, _LatentLayer),
    )
    for name, run, layer in (
        ("grouped heads, rotary", _causal, _GROUPED),
        ("one KV head, paired rotary", _causal, _Layer(152, 3, 1, 24, "pairs", biases=True)),
        ("q and k norms, own scale", _causal, _Layer(160, 6, 2, 80, "halves", True, scale=0.1)),
        ("partial rotary", _causal, _Layer(184, 4, 2, 48, "halves", True, True, unrotated=12)),
        ("no rotary, biases", _causal, _PLAIN),
        ("position bias", _causal, _BIASED),
        ("in a captured pass", _captured, _GROUPED),
        ("two cache groups", _two_groups, _GROUPED),
        ("on filled blocks", _filled, _GROUPED),
        ("bidirectional", _bidirectional, _PLAIN),
        ("bidirectional, position bias", _bidirectional, _BIASED),
        ("after a source", _after_a_source, _PLAIN),
        ("after a source, position bias", _after_a_source, _BIASED),
        ("sliding window", _causal, replace(_GROUPED, window=21)),
        ("drafts", _drafts, _GROUPED),
        ("drafts in a window", _drafts, replace(_GROUPED, window=3)),
        ("soft cap, heads of 256", _causal, _Layer(168, 2, 1, 256, "halves", soft_cap=1.5)),
        ("sinks, a short window", _causal, _Layer(176, 4, 2, 16, "halves", window=3, sinks=True)),
        ("latents", _causal, _LATENT),
        ("latents, narrowed queries", _captured, replace(_LATENT, query_rank=56, biases=True)),
    )
)
