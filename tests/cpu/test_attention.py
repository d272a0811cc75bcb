from dataclasses import replace

import numpy as np
import pytest

from hpu_runner.forward_meta.step import FORWARD, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import AttentionSpec, KeyValueSpec, NormSpec, Rotary, Span
from tests.support import cpu
from tests.support.cpu import Requests, assert_same_bits, normal, projection

pytestmark = pytest.mark.usefixtures("every_path")
HIDDEN = 19
WIDTHS = [("float32", 1e-5), ("bfloat16", 2e-2)]


def attention_spec(rng, heads, kv_heads, dim, *, rotary=None, normed=False, **more):
    def norm():
        return NormSpec(1 + normal(rng, dim) / 4, 1e-5) if normed else None

    if rotary:
        angles = normal(rng, 1024, dim // 2)
        more["rotary"] = Rotary(np.cos(angles), np.sin(angles), rotary == "interleaved")
    key, value = (projection(rng, kv_heads * dim, HIDDEN, bias=True) for _ in range(2))
    return AttentionSpec(
        projection(rng, heads * dim, HIDDEN), KeyValueSpec(key, value, norm()),
        projection(rng, HIDDEN, heads * dim), num_heads=heads, num_kv_heads=kv_heads, head_dim=dim,
        scale=dim**-0.5, cache_layer=1, query_norm=norm(), **more,
    )  # fmt: skip


def formula(spec, x, source_len=0, memory=None):
    """Attention over one whole request."""

    def heads(weights, of, norm=None, rotary=None):
        y = cpu.project(weights, of).reshape(len(of), -1, spec.head_dim)
        y = cpu.norm(norm, y) if norm else y
        if rotary:
            a, b = (y[..., ::2], y[..., 1::2]) if rotary.interleaved else np.split(y, 2, -1)
            turned = (a + 1j * b) * (rotary.cos + 1j * rotary.sin)[: len(of), None]
            a[:], b[:] = turned.real, turned.imag
        return y.repeat(spec.num_heads // y.shape[1], 1).swapaxes(0, 1)

    memory, own = x if memory is None else memory, spec.key_value
    queries = heads(spec.query, x, spec.query_norm, spec.rotary)
    scores = spec.scale * queries @ heads(own.key, memory, own.key_norm, spec.rotary).swapaxes(1, 2)
    key, query = np.arange(len(memory)), np.arange(len(x))[:, None]
    if spec.position_bias is not None:
        reach = spec.position_bias.shape[1] // 2
        scores += spec.position_bias[:, reach + np.clip(key - query, -reach, reach)]
    seen = key < source_len if spec.span is Span.SOURCE else (source_len <= key) & (key <= query)
    attended = cpu.softmax(np.where(seen, scores, -1e9)) @ heads(own.value, memory)
    return cpu.project(spec.output, attended.swapaxes(0, 1).reshape(len(x), -1))


def set_up(backend, spec, lengths, source_lens=None):
    shape = CacheLayout.uniform(2, spec.num_kv_heads, spec.head_dim)
    return backend.attention(spec), Requests(backend, shape, lengths, source_lens)


@pytest.mark.parametrize(("width", "tolerance"), WIDTHS)
@pytest.mark.parametrize(
    ("heads", "length", "block_size", "options"),
    [
        ((9, 3, 64), 270, 16, {"rotary": "halves"}),
        ((2, 2, 7), 40, 5, {}),
        ((14, 1, 10), 21, 1, {"rotary": "interleaved"}),
        ((4, 2, 80), 70, 32, {"rotary": "halves", "normed": True}),
        ((1, 1, 1), 19, 8, {}),
    ],
)
def test_causal(make, rng, width, tolerance, heads, length, block_size, options):
    spec, x = attention_spec(rng, *heads, **options), normal(rng, 1, length, HIDDEN)
    op, requests = set_up(make(width, block_size=block_size), spec, [length])
    result = requests.run(op, x, [(0, 0, length)])
    np.testing.assert_allclose(result, formula(spec, x[0]), atol=tolerance)


@pytest.mark.parametrize(("width", "tolerance"), WIDTHS)
@pytest.mark.parametrize("source", [5, 6, 263])
def test_an_encoder_and_its_decoder(make, rng, width, tolerance, source):
    backend, total = make(width), source + 9
    x, memory = normal(rng, 1, total, HIDDEN), normal(rng, 1, source, HIDDEN)
    spec = attention_spec(rng, 2, 2, 8, position_bias=normal(rng, 2, 7))
    causal, requests = set_up(backend, spec, [total], [source])

    def check(op, start, end, expected):
        result = requests.run(op, x, [(0, start, end - start)])
        np.testing.assert_allclose(result, expected[start:end], atol=tolerance)

    both_ways = replace(spec, span=Span.SOURCE, cache_layer=0)
    check(backend.attention(both_ways), 0, source, formula(both_ways, x[0], source))
    check(causal, source, total, formula(spec, x[0], source))

    crossed = replace(both_ways, position_bias=None)
    writer = backend.cache_writer(crossed.key_value, 0)
    assert_same_bits(requests.run(writer, memory, [(0, 0, source)]), memory[0])
    reader = backend.attention(replace(crossed, key_value=None))
    check(reader, source, total, formula(crossed, x[0], source, memory[0]))


@pytest.mark.parametrize("width", ["float32", "bfloat16", "int8"])
def test_the_same_bits_under_any_schedule(make, rng, width):
    lengths = [790, 270, 33]
    spec, x = attention_spec(rng, 6, 2, 12, rotary="halves"), normal(rng, 3, max(lengths), HIDDEN)
    op, requests = set_up(make(width, threads=1), spec, lengths)
    whole = [requests.run(op, x, [(slot, 0, length)]) for slot, length in enumerate(lengths)]

    for threads, block_size in ((2, 16), (3, 7), (5, 48)):
        op, requests = set_up(make(width, threads=threads, block_size=block_size), spec, lengths)
        done = [0, 0, 0]
        while waiting := [slot for slot in range(3) if done[slot] < lengths[slot]]:
            wanted = {slot: rng.choice([1, 1, 2, 5, 17, 130]) for slot in rng.permutation(waiting)}
            rows = [(s, done[s], min(n, lengths[s] - done[s])) for s, n in wanted.items()]
            chunks, decodes = [r for r in rows if r[2] > 1], [r for r in rows if r[2] == 1]
            result = requests.run(op, x, chunks, [r[:2] for r in decodes], rng.choice([0, 3]))
            expected = [whole[slot][start : start + n] for slot, start, n in chunks + decodes]
            assert_same_bits(result, np.concatenate(expected))
            for slot, _, count in rows:
                done[slot] += count


@pytest.mark.parametrize("width", ["float32", "bfloat16"])
def test_a_later_nan_does_not_reach_back(make, rng, width):
    x = normal(rng, 1, 9, HIDDEN)
    op, requests = set_up(make(width), attention_spec(rng, 2, 2, 8), [9])
    clean = requests.run(op, x, [(0, 0, 9)])
    x[0, 5] = np.nan
    spoilt = requests.run(op, x, [(0, 0, 9)])
    assert_same_bits(spoilt[:5], clean[:5])
    assert np.isnan(spoilt[5:]).all()


def test_a_copied_block_serves_another_request(make, rng):
    backend, x = make("bfloat16"), normal(rng, 1, 21, HIDDEN).repeat(2, 0)
    op, requests = set_up(backend, attention_spec(rng, 2, 1, 8), [21, 21])
    whole = requests.run(op, x, [(0, 0, 21)])
    backend.upload(Step({FORWARD: requests.meta()}, block_copies=requests.tables.block_tables[0].T))
    assert_same_bits(requests.run(op, x, decodes=[(1, 20)]), whole[20:])
