"""The fused middle of latent attention. tests/conformance compares it with the reference."""

import numpy as np
import pytest

from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.composed import ComposingBackend
from hpu_runner.ops.specs import LatentAttentionSpec, NormSpec, Rotary
from tests.support.cpu import Requests, assert_same_bits, normal, projection

HIDDEN, HEADS, PLAIN, ROTATED, LATENT, VALUE = 24, 5, 10, 6, 37, 9
LENGTHS = [300, 20]


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize("width", ["float32", "bfloat16"])
def test_it_has_the_bits_of_the_small_ops_under_any_schedule(make, rng, width):
    angles = normal(rng, max(LENGTHS), ROTATED // 2)
    spec = LatentAttentionSpec(
        num_heads=HEADS,
        scale=0.3,
        cache_layer=0,
        query=projection(rng, HEADS * (PLAIN + ROTATED), HIDDEN),
        latent=projection(rng, LATENT + ROTATED, HIDDEN),
        latent_norm=NormSpec(normal(rng, LATENT), 1e-6),
        key_value=projection(rng, HEADS * (PLAIN + VALUE), LATENT),
        output=projection(rng, HIDDEN, HEADS * VALUE),
        rotary=Rotary(np.cos(angles), np.sin(angles)),
    )
    x, layout = normal(rng, 2, max(LENGTHS), HIDDEN), CacheLayout.latent(1, LATENT + ROTATED)
    backend = make(width, threads=1)
    op, requests = (
        ComposingBackend.latent_attention(backend, spec),
        Requests(backend, layout, LENGTHS),
    )
    long, short = (requests.run(op, x, [(slot, 0, n)]) for slot, n in enumerate(LENGTHS))

    backend = make(width, threads=3)
    op, requests = backend.latent_attention(spec), Requests(backend, layout, LENGTHS)
    mixed = requests.run(op, x, [(1, 0, 19), (0, 0, 290)], padding=3)
    assert_same_bits(mixed, np.vstack([short[:19], long[:290]]))
    mixed = requests.run(op, x, [(0, 290, 9)], [(1, 19)], padding=3)
    assert_same_bits(mixed, np.vstack([long[290:299], short[19:]]))
    assert_same_bits(requests.run(op, x, decodes=[(0, 299)]), long[299:])
