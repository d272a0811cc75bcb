"""A quantized checkpoint's codes, on the kernels that keep them narrow."""

import numpy as np
import pytest

from hpu_runner.ops.formats import CODE_DTYPES, Scales
from hpu_runner.ops.specs import MlpSpec, Projection
from tests.support import cpu
from tests.support.cpu import assert_same_bits, normal, run

pytestmark = pytest.mark.usefixtures("every_path")
INPUTS = np.arange(300, dtype=np.int32)
GROUPINGS = {
    "by channel": INPUTS * 0,
    "of 32": INPUTS // 32,
    "of 96": INPUTS // 96,
    "of 256": INPUTS // 256,
    "of 20": INPUTS // 20,
    "cut by a rank": (INPUTS + 96) // 128,
    "reordered": np.random.default_rng(1).permutation(INPUTS // 128),
    "one left out": INPUTS // 64 * 2,
}


def coded(rng, format, groups, outputs=37):
    """Every code occurs, but FP8's NaN. The codes are transposed in memory, as AWQ's are."""
    every = np.arange(16 if "4" in format else 256, dtype=np.uint8).view(CODE_DTYPES[format])
    codes = rng.choice(every[~np.isnan(np.float32(every))], (len(groups), outputs)).T
    grid = outputs, groups.max() + 1
    zeros = {"int4": (0, 17), "int8": (-128, 128)}.get(format)
    factors = np.float32(rng.uniform(0.25, 1, grid) * rng.choice([-1, 1], grid))
    scales = Scales(factors, groups, zeros and rng.integers(*zeros, grid, np.int8))
    return Projection(codes, normal(rng, outputs), scales)


def weights_of(spec):
    scales = spec.scales
    zeros = 0 if scales.zero_points is None else scales.zero_points[:, scales.groups]
    return (np.float32(spec.weight) - zeros) * scales.factors[:, scales.groups]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", CODE_DTYPES)
def test_codes_give_the_products_of_their_weights_in_any_batch(make, rng, format, dtype):
    backend = make(dtype)
    # Exact in bfloat16, and in int8, since any 32 inputs that share a scale have the largest value.
    x = np.float32(rng.choice([-127, 127, 127, 127, -127, 0, 3, -64], (40, len(INPUTS))))
    x *= np.float32(2) ** rng.integers(-9, 9, (40, 1))
    for name, groups in GROUPINGS.items():
        spec = coded(rng, format, groups)
        linear, weights = backend.linear(spec), weights_of(spec)
        result = run(backend, linear, x)
        error = result - cpu.project(Projection(weights, spec.bias), x)
        assert (abs(error) <= 5e-6 * (abs(x) @ abs(weights).T + 1)).all(), name
        for rows in range(1, 26) if name == "of 96" else [1]:
            assert_same_bits(run(backend, linear, x[:rows]), result[:rows])


def test_an_outlier_coarsens_no_more_than_128_activations(make, rng):
    backend, x = make("bfloat16"), normal(rng, 4, len(INPUTS))
    spec = coded(rng, "int4", GROUPINGS["by channel"])
    x[:, :128], x[3, 200] = 0, np.nan
    linear = backend.linear(spec)
    clean = run(backend, linear, x)
    exact = cpu.project(Projection(weights_of(spec), spec.bias), x[:3])
    assert np.std(clean[:3] - exact) < 0.01 * np.std(exact)  # a step is 2% of a deviation
    assert np.isnan(clean[3]).all()
    x[:, 5] = 1000
    gained = run(backend, linear, x)[:3] - clean[:3]
    np.testing.assert_allclose(gained - 1000 * weights_of(spec)[:, 5], 0, atol=0.1)


@pytest.mark.parametrize("gate", [("int4", "of 32"), ("int4", "reordered"), ("fp8", "of 32")])
def test_a_gate_may_differ_from_what_it_gates(make, rng, gate):
    backend, x = make(), normal(rng, 3, len(INPUTS)) / 100
    up, down = coded(rng, "int4", GROUPINGS["of 32"]), coded(rng, "fp4", INPUTS[:37] // 32)
    parts = up, down, coded(rng, gate[0], GROUPINGS[gate[1]])
    expected = cpu.mlp(MlpSpec(*(Projection(weights_of(p), p.bias) for p in parts)), x)
    result = run(backend, backend.mlp(MlpSpec(*parts)), x)
    np.testing.assert_allclose(result, expected, atol=1e-5 * abs(expected).max())
