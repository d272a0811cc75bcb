"""How a step would be shared out among many threads, by the sizes of its tasks.

A job is a set of tasks, and ends in a barrier if it has more than one. The layers have the sizes of
SmolLM2-1.7B, and the experts those of Qwen3-30B-A3B but for their number.
"""

import math

import ml_dtypes
import numpy as np
import pytest

from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import (
    AttendSpec,
    AttentionSpec,
    KeyValueSpec,
    MlpSpec,
    NormSpec,
    Projection,
)
from tests.support.cpu import Requests, assert_same_bits, normal

THREADS = [8, 24, 48, 96, 128]
HIDDEN = 2048
SMALL = 16384  # values, which take a few microseconds: about as long as a barrier


def evenness(sizes, threads):
    """The least share of the threads' time that is work, in whatever order tasks are stolen."""
    total, largest = sum(sizes), max(sizes)
    longest = min(math.ceil(len(sizes) / threads) * largest, (total - largest) / threads + largest)
    return total / threads / longest


def barriers(jobs):
    return sum(len(sizes) > 1 for sizes in jobs)


def large(jobs):
    return [sizes for sizes in jobs if max(sizes) > SMALL]


def zeros(outputs, inputs):
    return Projection(np.zeros((outputs, inputs), ml_dtypes.bfloat16))


def ones(backend, rows, width=HIDDEN):
    return backend.from_host(np.ones((rows, width), np.float32))


@pytest.mark.parametrize("threads", THREADS)
def test_a_layer(make, threads):
    backend, square, wide = (
        make("int8", threads=threads),
        zeros(HIDDEN, HIDDEN),
        zeros(8192, HIDDEN),
    )
    heads = {"num_heads": 32, "num_kv_heads": 32, "head_dim": 64, "scale": 1, "cache_layer": 0}
    norm = backend.add_norm(NormSpec(np.ones(HIDDEN, np.float32), 1e-5))
    attention = backend.attention(
        AttentionSpec(square, KeyValueSpec(square, square), square, **heads)
    )
    mlp = backend.mlp(MlpSpec(wide, zeros(HIDDEN, 8192), wide))
    requests = Requests(backend, CacheLayout.uniform(1, 32, 64), [512])

    def jobs_of(chunks=(), decodes=()):
        meta = requests.upload(chunks, decodes)
        x = ones(backend, len(meta.positions))
        return backend._machine.census(lambda: mlp(norm(attention(norm(x, x)[0], meta), x)[0]))

    jobs = jobs_of([(0, 0, 512)])
    assert barriers(jobs) == (12 if threads < 96 else 13)  # one more if attention is cut by keys
    assert min(evenness(sizes, threads) for sizes in large(jobs)) > 0.75

    # A decode step cannot cut a product finer than a panel of up to 32 outputs.
    panel = {"avx2": 16, "avx2_vnni": 16, "portable": 8}.get(backend.path, 32)
    for rows, count in ((1, 5), (16, 12)):
        jobs = jobs_of(decodes=[(0, 255)] * rows)
        assert barriers(jobs) == count
        qkv, attend, *others = large(jobs)
        for sizes, outputs in zip([qkv, *others], (6144, 2048, 16384, 2048), strict=True):
            assert evenness(sizes, threads) > 0.94 * evenness([1] * (outputs // panel), threads)
        assert evenness(attend, threads) == pytest.approx(evenness([1] * 32 * rows, threads))


@pytest.mark.parametrize("threads", THREADS)
def test_attention_of_one_long_sequence(make, threads):
    backend = make("bfloat16", threads=threads, block_size=256)
    spec = AttendSpec(num_heads=32, num_kv_heads=8, head_dim=2, scale=1, cache_layer=0)
    attend = backend.attend(spec)
    requests = Requests(backend, CacheLayout.uniform(1, 8, 2), [32768])
    long_and_short = [(0, 32767)] + [(0, 100)] * 63
    for chunks, decodes in (
        ([], [(0, 32767)]),
        ([(0, 32760, 8)], []),
        ([], long_and_short),
        ([(0, 0, 512)], []),
        ([(0, 8000, 32)], long_and_short),
    ):
        meta = requests.upload(chunks, decodes)
        queries = ones(backend, len(meta.positions), 64)
        jobs = backend._machine.census(lambda: attend(queries, None, None, meta))  # noqa: B023
        assert evenness(max(jobs, key=sum), threads) > 0.85, (chunks, len(decodes))


@pytest.mark.parametrize("tokens", range(2, 9))
def test_a_row_of_a_few_tokens_reads_its_keys_once(make, tokens):
    backend = make("bfloat16", threads=128)
    attend = backend.attend(
        AttendSpec(num_heads=16, num_kv_heads=2, head_dim=2, scale=1, cache_layer=0)
    )
    requests = Requests(backend, CacheLayout.uniform(1, 2, 2), [1024])
    meta = requests.upload([(0, 1024 - tokens, tokens)])
    jobs = backend._machine.census(lambda: attend(ones(backend, tokens, 32), None, None, meta))
    assert len(max(jobs, key=sum)) == 2 * 4  # a task for each KV head and segment of 256 keys


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_attention_has_the_same_bits_on_any_number_of_threads(make, rng, cache):
    spec = AttendSpec(num_heads=4, num_kv_heads=2, head_dim=8, scale=0.3, cache_layer=0)
    x, results = normal(rng, 1, 1500, 64), []
    for threads in (1, 8, 128):
        backend = make("bfloat16", threads=threads, cache=cache)
        attend = backend.attend(spec)
        requests = Requests(backend, CacheLayout.uniform(1, 2, 8), [1500])

        def op(rows, meta, backend=backend, attend=attend):
            return attend(*map(backend.from_host, np.hsplit(backend.to_host(rows), [32, 48])), meta)

        steps = [[(0, 0, 1400)], [(0, 1400, 94)], [(0, 1494, 5)], [(0, 1499, 1)]]
        results.append(np.concatenate([requests.run(op, x, chunks) for chunks in steps]))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("threads", [8, 128])
def test_experts_share_their_jobs(make, threads):
    backend, up = make("int8", threads=threads), zeros(768, HIDDEN)
    mix = backend.mix_experts([MlpSpec(up, zeros(HIDDEN, 768), up)] * 8, 0)
    for rows, count in ((1, 4), (24, 6)):
        x, weights = ones(backend, rows), ones(backend, rows, 8)
        jobs = backend._machine.census(lambda: mix(x, weights))  # noqa: B023
        assert barriers(jobs) == count
        assert [evenness(sizes, threads) > 0.9 for sizes in large(jobs)] == [True, True]
