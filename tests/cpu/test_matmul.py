import ml_dtypes
import numpy as np
import pytest

from hpu_runner.ops.specs import MlpSpec, Projection
from tests.support import cpu
from tests.support.cpu import assert_same_bits, normal, projection, run

pytestmark = pytest.mark.usefixtures("every_path")
WIDTHS = ["float32", "bfloat16", "int8", "int4"]
SIZES = [(n, 1 + 7 * n % 67) for n in range(1, 67)] + [(130, 1025), (257, 2100)]


@pytest.mark.parametrize("width", WIDTHS)
def test_products_of_any_size(make, rng, width):
    backend = make(width)
    for outputs, inputs in SIZES:
        spec = projection(rng, outputs, inputs, bias=outputs % 3 == 0)
        x = normal(rng, 1 + outputs % 14, inputs)
        error = run(backend, backend.linear(spec), x) - cpu.project(
            spec, x, cpu.rounding_of(backend)
        )
        # Rounding each side to 255 levels over about 7 deviations errs by 1% of a typical product.
        # 16 levels err by 7.5%.
        typical = np.outer(*(np.linalg.norm(m, axis=1) for m in (x, spec.weight))) / inputs**0.5
        bound = {"int8": 0.06, "int4": 0.45}.get(width, 2e-5) * (typical + ("float" in width))
        assert (abs(error) <= bound).all(), (outputs, inputs)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_row_has_the_same_bits_in_any_batch(make, rng, width):
    spec, x = projection(rng, 421, 1100, bias=True), normal(rng, 300, 1100)
    single = make(width, threads=1)
    head = single.linear(spec)
    alone = np.concatenate([run(single, head, row[None]) for row in x])
    for threads in (1, 3):
        backend = make(width, threads=threads)
        head = backend.linear(spec)
        for rows in [*range(1, 27), 300]:
            assert_same_bits(run(backend, head, x[:rows]), alone[:rows])


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_itself_alone(make, rng, width, poison):
    backend, x = make(width), normal(rng, 3, 70)
    head = backend.linear(projection(rng, 40, 70))
    clean = run(backend, head, x)
    x[1, 66] = poison
    spoilt = run(backend, head, x)
    assert not np.isfinite(spoilt[1]).any()
    assert_same_bits(spoilt[::2], clean[::2])


def test_int8_sums_do_not_saturate(make):
    """Mixed, a lone 1 is a whole run of the largest magnitude, on both sides at once."""
    backend, ones = make("int8"), np.eye(64, dtype=np.float32)
    np.testing.assert_allclose(run(backend, backend.head(Projection(ones)), ones), ones, atol=0.01)


def read_back(backend, weights):
    """The weights as an MLP multiplies by them. A head would keep more bits."""
    return run(backend, backend.linear(Projection(weights)), np.eye(weights.shape[1])).T


def test_int4_errs_less_than_16_even_levels_for_each_32_weights(make, rng):
    weights = normal(rng, 64, 1152)
    blocks = weights.reshape(-1, 32)
    step = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / -8
    q4_0 = np.clip(np.round(blocks / step), -8, 7) * step  # at 4.5 bits
    error = read_back(make("int4"), weights) - weights
    assert np.mean(error**2) < 0.8 * np.mean((q4_0 - blocks) ** 2)


def test_int4_fits_blocks_whose_weights_are_all_alike(make):
    """Mixed, a lone weight is a run of one magnitude, and at some inputs, of one sign."""
    ones = np.eye(64, dtype=np.float32)
    np.testing.assert_allclose(read_back(make("int4"), ones), ones, atol=0.03)


def test_int4_keeps_the_small_weights_of_an_input(make, rng):
    weights = normal(rng, 64, 128)
    weights[:, 5] /= 20
    weights[:, 6], weights[7] = 0, 0
    error = read_back(make("int4"), weights) - weights
    assert np.std(error[:, 5]) < 0.12 * np.std(weights[:, 5])  # unbalanced, it would be 1.5
    assert abs(error[:, 6]).max() < 0.02
    assert abs(error[7]).max() < 1e-20


def test_int4_keeps_them_beside_a_part_whose_weights_are_not_small(make, rng):
    gate, up = np.ones((64, 128), np.float32), normal(rng, 64, 128)
    gate[:, 5], up[:, 5] = 10, up[:, 5] / 20
    spec = MlpSpec(Projection(up), Projection(np.eye(64, dtype=np.float32)), Projection(gate))
    backend, x = make("int4"), np.eye(128, dtype=np.float32)[5:6]
    expected = cpu.mlp(spec, x)
    assert np.std(run(backend, backend.mlp(spec), x) - expected) < 0.2 * np.std(expected)


def test_int8_keeps_small_inputs_beside_an_outlier(make, rng):
    spec, x = projection(rng, 64, 576), normal(rng, 8, 576)
    spec.weight[:, 5], x[:, 5] = 0, 100
    backend, exact = make("int8"), cpu.project(spec, x)
    step = 100 / 127
    unmixed = cpu.project(spec, np.round(x / step) * step)
    assert np.std(run(backend, backend.head(spec), x) - exact) < np.std(unmixed - exact) / 4


@pytest.mark.parametrize("stored", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("width", ["float32", "bfloat16"])
def test_weights_of_any_type_and_stride_convert_exactly(make, rng, stored, width):
    weights = (normal(rng, 70, 90) * 10.0 ** rng.integers(-8, 4, (70, 90))).astype(stored)
    weights[0, :3] = 1 + 2**-8, 1 + 3 * 2**-8, 0  # two ties in bfloat16
    weights.flags.writeable = False
    backend = make(width)
    for weight in (weights, weights.T, weights[3:40, 5:50], weights[::-2, ::3]):
        expected = cpu.to_bfloat16(weight) if width == "bfloat16" else np.float32(weight)
        np.testing.assert_array_equal(read_back(backend, weight), expected)


@pytest.mark.parametrize("activation", cpu.ACTIVATIONS)
def test_activations_over_their_range(make, activation):
    one, backend = Projection(np.ones((1, 1), np.float32)), make()
    x = np.float32([*np.linspace(-20, 20, 801), -1e30, -100, 100, 1e30, np.nan])[:, None]
    result = run(backend, backend.mlp(MlpSpec(one, one, None, activation)), x)
    np.testing.assert_allclose(result, cpu.ACTIVATIONS[activation](np.float64(x)), 1e-6, 5e-7)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("inner", [1, 15, 16, 33, 100])
def test_mlp(make, rng, gated, inner):
    gate = projection(rng, inner, 21) if gated else None
    spec = MlpSpec(projection(rng, inner, 21, bias=True), projection(rng, 9, inner, True), gate)
    backend, x = make("bfloat16"), normal(rng, 13, 21)
    expected = cpu.mlp(spec, x, cpu.rounding_of(backend))
    np.testing.assert_allclose(run(backend, backend.mlp(spec), x), expected, atol=1e-5)


@pytest.mark.parametrize("strays", [0, 0.002, 0.3], ids=["none", "patched", "too many to squeeze"])
def test_squeezed_weights_lose_nothing(make, rng, strays):
    """Rows of every scale, and among them weights far below their panel's largest."""
    scales = np.repeat(2.0 ** rng.integers(-40, 40, 8), 32)[:, None]
    weights = cpu.to_bfloat16(normal(rng, 256, 384) * scales)
    stray = rng.random(weights.shape) < strays
    weights[stray] *= rng.choice([0, 2.0**-15, -(2.0**-17), 2.0**-60], stray.sum())
    weights[0, :2], weights[-1, -2:] = 0, 0  # the first and the last place
    backend, identity = make("bfloat16"), np.eye(384, dtype=np.float32)
    head = backend.head(Projection(weights))
    np.testing.assert_array_equal(run(backend, head, identity), weights.T)
    for rows in (1, 2, 5, 12):
        for part in (slice(rows), slice(-rows, None)):
            np.testing.assert_array_equal(run(backend, head, identity[part]), weights.T[part])
