"""Windows, soft caps, sinks and latents keep a request's bits, whatever the schedule."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import AttendSpec
from tests.support.cpu import Requests, assert_same_bits, normal

LENGTHS = [600, 270, 33]


class Forgetful(Requests):
    """Requests whose blocks leave the list, and turn to NaN, once the window has passed them."""

    def __init__(self, backend, shape, lengths, window):
        super().__init__(backend, shape, lengths)
        self.window = window

    def meta(self, *args):
        meta = super().meta(*args)
        for part in (meta.prefill, meta.decode):
            view = part.blocks[0]
            if not len(part.slots):
                continue
            gone = np.maximum(part.context_lens + 1 - self.window, 0) // self.tables.block_size
            for slot, count in zip(part.slots, gone, strict=True):
                old = self.tables.block_tables[0, slot, :count]
                self.backend.fill_blocks(old[-20:].tolist(), math.nan)
            view.first_columns = gone
            view.block_starts, view.block_counts = (
                view.block_starts + gone,
                view.block_counts - gone,
            )
        return meta


def set_up(backend, spec, window=None):
    """The op on rows of [queries | keys | values], and requests that keep `window` positions."""
    attend, size = backend.attend(spec), spec.head_dim
    layout = CacheLayout.latent(1, size) if spec.latent_dim else CacheLayout.uniform(1, 1, size)

    def op(x, meta):
        q, k, v = map(backend.from_host, np.hsplit(backend.to_host(x), [-2 * size, -size]))
        return attend(q, k, None if spec.latent_dim else v, meta)

    return op, Forgetful(backend, layout, LENGTHS, window or max(LENGTHS))


def spec_with(heads, size, **options):
    return AttendSpec(
        num_heads=heads, num_kv_heads=1, head_dim=size, scale=0.3, cache_layer=0, **options
    )


SPECS = {
    "a short window": spec_with(1, 12, window=3),
    "a long one, a cap and sinks": spec_with(
        2, 12, window=270, soft_cap=2.0, sinks=np.float32([3, -1])
    ),
    "latents": spec_with(7, 21, latent_dim=13),
    "an odd head of more than one run": replace(spec_with(3, 71), scale=0.12),
}


@pytest.fixture
def make_cache(make):
    """`make_cache(dtype)` is a back end with a cache of that dtype."""
    return lambda dtype, **more: (
        make(cache=dtype, **more) if dtype == "int8" else make(dtype, **more)
    )


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize(
    ("name", "cache"),
    [
        *itertools.product(list(SPECS)[:3], ["float32", "bfloat16"]),
        *((name, "int8") for name in SPECS if name != "latents"),
    ],
)
def test_the_same_bits_under_any_schedule(make_cache, rng, name, cache):
    spec, tolerance = SPECS[name], 1e-5 if cache == "float32" else 4e-2
    x = normal(rng, len(LENGTHS), max(LENGTHS), (spec.num_heads + 2) * spec.head_dim)
    op, requests = set_up(make_cache(cache, threads=1), spec)
    whole = [requests.run(op, x, [(slot, 0, length)]) for slot, length in enumerate(LENGTHS)]

    *queries, keys, values = np.hsplit(np.float64(x[0, -(spec.window or 0) :]), spec.num_heads + 2)
    scores = spec.scale * np.stack(queries)[:, -1] @ keys.T
    weights = np.exp(spec.soft_cap * np.tanh(scores / spec.soft_cap) if spec.soft_cap else scores)
    totals = weights.sum(1) + (0 if spec.sinks is None else np.exp(spec.sinks))
    last = weights / totals[:, None] @ (keys[:, : spec.latent_dim] if spec.latent_dim else values)
    np.testing.assert_allclose(whole[0][-1], last.ravel(), atol=tolerance)

    for threads, block_size in ((2, 16), (3, 48 if cache == "int8" else 7)):
        op, requests = set_up(
            make_cache(cache, threads=threads, block_size=block_size), spec, spec.window
        )
        done = [0] * len(LENGTHS)
        while waiting := [slot for slot, length in enumerate(LENGTHS) if done[slot] < length]:
            wanted = {slot: rng.choice([1, 1, 2, 5, 17, 130]) for slot in rng.permutation(waiting)}
            rows = [(s, done[s], min(n, LENGTHS[s] - done[s])) for s, n in wanted.items()]
            chunks, decodes = [r for r in rows if r[2] > 1], [r for r in rows if r[2] == 1]
            result = requests.run(op, x, chunks, [r[:2] for r in decodes], rng.choice([0, 3]))
            expected = [whole[slot][start : start + n] for slot, start, n in chunks + decodes]
            assert_same_bits(result, np.concatenate(expected))
            for slot, _, count in rows:
                done[slot] += count


@pytest.mark.parametrize("cache", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    "spoilt_part", [slice(8, 16), slice(16, 24), slice(24)], ids=["key", "value", "all"]
)
def test_a_nan_leaves_with_the_window(make_cache, rng, cache, spoilt_part):
    x = normal(rng, 1, 30, 3 * 8)
    op, requests = set_up(make_cache(cache), spec_with(1, 8, window=6))
    clean = requests.run(op, x, [(0, 0, 30)])
    x[0, 4, spoilt_part] = np.nan
    spoilt = requests.run(op, x, [(0, 0, 30)])
    assert_same_bits(spoilt[:4], clean[:4])
    assert np.isnan(spoilt[4:10]).all()
    assert_same_bits(spoilt[10:], clean[10:])


def test_a_list_without_blocks_that_the_window_needs_is_refused(make, rng):
    op, requests = set_up(make(), spec_with(1, 8, window=18), window=17)
    with pytest.raises(ValueError, match="begin after the first key"):
        requests.run(op, normal(rng, 1, 33, 3 * 8), decodes=[(0, 32)])


def test_a_latent_is_cached_once(make):
    assert make("bfloat16").block_bytes(CacheLayout.latent(3, 576)) == 3 * 16 * 576 * 2
