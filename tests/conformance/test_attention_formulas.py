"""Attention's options against their formulas in float64, on whole sequences with no cache."""

import numpy as np
import pytest

from hpu_runner.ops import registry
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.specs import AttendSpec, LatentAttentionSpec, Rotary
from hpu_runner.verify.bench import Bench, limits_for

LENGTH, HEADS = 41, 4
# The dtype, and the error allowed as a share of the largest result.
PRECISION = {"reference": ("float32", 1e-5), "cpu": ("float32", 1e-5), "sim": ("bfloat16", 2e-2)}


@pytest.fixture(params=PRECISION)
def on(request):
    dtype, tolerance = PRECISION[request.param]
    options = BackendOptions(limits_for(8), dtype, threads=2)
    return Bench(registry.create_backend(request.param, options), padded=True), tolerance


def served(bench, op, *inputs):
    """`op` on one request: two chunks, then two decode steps."""
    results = []
    for start, end in ((0, 11), (11, LENGTH - 2), (LENGTH - 2, LENGTH - 1), (LENGTH - 1, LENGTH)):
        run = [(0, start, end - start)]
        meta = bench.upload(run) if end - start > 1 else bench.upload([], run)
        first = 0 if end - start > 1 else meta.prefill.num_tokens
        padding = ((first, meta.shape.tokens - first - (end - start)), (0, 0))
        rows = [bench.backend.from_host(np.pad(x[start:end], padding)) for x in inputs]
        results.append(bench.read(op(*rows, meta), meta))
    return np.concatenate(results)


def attention(queries, keys, values, scale, window=None, soft_cap=None, sinks=None):
    """[LENGTH, HEADS, any] each -> [LENGTH, HEADS * any]"""
    out = np.zeros(values.shape)
    for p, head in np.ndindex(LENGTH, HEADS):
        seen = slice(max(0, p + 1 - (window or LENGTH)), p + 1)
        scores = scale * keys[seen, head].astype(float) @ queries[p, head]
        weights = np.exp(soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores)
        sink = 0 if sinks is None else np.exp(sinks[head])
        out[p, head] = weights @ values[seen, head] / (weights.sum() + sink)
    return out.reshape(LENGTH, -1)


SINKS = np.array([2.0, -1.0, 4.0, 0.5], np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 13},
        {"soft_cap": 1.5},
        {"sinks": SINKS},
        {"window": 8, "soft_cap": 50.0, "sinks": SINKS},
    ],
    ids="+".join,
)
def test_an_option(on, options):
    (bench, tolerance), size = on, 16
    spec = AttendSpec(
        num_heads=HEADS, num_kv_heads=2, head_dim=size, scale=0.3, cache_layer=0, **options
    )
    op = bench.backend.attend(spec)
    bench.allocate_cache(CacheLayout.uniform(1, 2, size))
    qkv = [bench.values(LENGTH, heads, size) for heads in (HEADS, 2, 2)]
    actual = served(bench, op, *(x.reshape(LENGTH, -1) for x in qkv))
    expected = attention(qkv[0], qkv[1].repeat(2, 1), qkv[2].repeat(2, 1), 0.3, **options)
    assert abs(actual - expected).max() < tolerance * abs(expected).max()


@pytest.mark.parametrize("query_rank", [None, 20])
def test_latent_attention_equals_attention_over_the_expanded_keys_and_values(on, query_rank):
    (bench, tolerance), hidden, latent, plain, rotated, value = on, 48, 24, 10, 8, 6
    angles = np.arange(bench.limits.max_model_len)[:, None] * 0.5 ** np.arange(rotated // 2)
    spec = LatentAttentionSpec(
        num_heads=HEADS,
        scale=0.3,
        cache_layer=0,
        query_down=query_rank and bench.projection(query_rank, hidden, bias=True),
        query_norm=query_rank and bench.norm(query_rank),
        query=bench.projection(HEADS * (plain + rotated), query_rank or hidden),
        latent=bench.projection(latent + rotated, hidden, bias=True),
        latent_norm=bench.norm(latent),
        key_value=bench.projection(HEADS * (plain + value), latent),
        output=bench.projection(hidden, HEADS * value, bias=True),
        rotary=Rotary(np.cos(angles, dtype="f"), np.sin(angles, dtype="f"), interleaved=True),
    )
    op = bench.backend.latent_attention(spec)
    bench.allocate_cache(CacheLayout.latent(1, latent + rotated))
    x = bench.values(LENGTH, hidden)

    def project(by, x):
        return x.astype(float) @ by.weight.T + (0 if by.bias is None else by.bias)

    def norm(by, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + by.eps) * by.weight

    def rotate(x):
        return (x.copy().view(complex) * np.exp(1j * angles[:LENGTH, None])).view(float)

    narrow = norm(spec.query_norm, project(spec.query_down, x)) if query_rank else x
    queries = project(spec.query, narrow).reshape(LENGTH, HEADS, -1)
    queries[..., plain:] = rotate(queries[..., plain:])
    latents, shared = np.hsplit(project(spec.latent, x), [latent])
    expanded = project(spec.key_value, norm(spec.latent_norm, latents)).reshape(LENGTH, HEADS, -1)
    keys = np.dstack([expanded[..., :plain], rotate(shared[:, None]).repeat(HEADS, 1)])
    expected = project(spec.output, attention(queries, keys, expanded[..., plain:], 0.3))
    assert abs(served(bench, op, x) - expected).max() < tolerance * abs(expected).max()
