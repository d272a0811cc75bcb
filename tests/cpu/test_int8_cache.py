"""What is particular to the int8 KV cache. test_attention_options.py has its bits and windows."""

import numpy as np
import pytest

from hpu_runner.errors import ConfigError
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import AttendSpec
from tests.support.cpu import Requests, normal, softmax


def attended(backend, queries, keys, values):
    """One head's causal attention over [T, D] each, and the formula's."""
    length, size = keys.shape
    spec = AttendSpec(num_heads=1, num_kv_heads=1, head_dim=size, scale=size**-0.5, cache_layer=0)
    meta = Requests(backend, CacheLayout.uniform(1, 1, size), [length]).upload([(0, 0, length)])
    result = backend.attend(spec)(*map(backend.from_host, (queries, keys, values)), meta)
    scores = np.where(np.tri(length), spec.scale * np.float64(queries) @ keys.T, -np.inf)
    return backend.to_host(result), softmax(scores) @ values


def relative_error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("size", [64, 96])
def test_one_huge_channel_does_not_drown_the_rest_of_a_key(make, rng, size):
    queries, keys, values = normal(rng, 3, 200, size)
    queries[:, -1], keys[:, -1] = 0, 100
    # Unmixed, steps of 100 / 127 would give the scores an error of 0.23. Mixing makes it a seventh.
    assert relative_error(*attended(make(cache="int8"), queries, keys, values)) < 0.05


@pytest.mark.usefixtures("every_path")
def test_the_largest_sums_do_not_overflow(make, rng):
    queries, keys, values = np.zeros((3, 256, 512), np.float32)
    values[:] = 1
    np.testing.assert_allclose(*attended(make(cache="int8"), queries, keys, values), rtol=1e-4)

    # A lone channel in each run is mixed into 64 of one size, so all codes are the largest.
    queries[:, ::64], keys[::2, ::64], values[1::2] = 2, 2, -1
    np.testing.assert_allclose(*attended(make(cache="int8"), queries, keys, values), rtol=1e-3)


def test_small_weights_count_beside_a_large_one(make, rng):
    queries, keys, values = np.zeros((3, 256, 16), np.float32)
    queries[:, 0], keys[0, 0], values[0, 0], values[1:, 1] = 4, 7, 1, 1  # each weighs 1 in 1,100
    np.testing.assert_allclose(*attended(make(cache="int8"), queries, keys, values), atol=2e-3)


def test_a_key_or_value_takes_a_byte_a_channel_and_a_scale(make):
    assert make(cache="int8").block_bytes(CacheLayout.uniform(3, 5, 64)) == 3 * 5 * 16 * 2 * 68


def test_its_limits_are_named(make):
    with pytest.raises(ConfigError, match="a multiple of 16, not 8"):
        make(cache="int8", block_size=8)
    for layout in (CacheLayout.latent(1, 64), CacheLayout.uniform(1, 1, 513)):
        with pytest.raises(ConfigError, match="latents, or heads of more than 512"):
            make(cache="int8").block_bytes(layout)
