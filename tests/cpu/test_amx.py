"""The AMX kernels, on emulated instructions. A CPU that has AMX also runs them as `every_path`."""

import numpy as np
import pytest

from hpu_runner.errors import ConfigError
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.specs import MlpSpec, Projection
from tests.cpu.test_codes import GROUPINGS, coded, weights_of
from tests.support import cpu
from tests.support.cpu import assert_same_bits, normal, projection, run

pytestmark = pytest.mark.skipif(
    "amx_emulated" not in _native.supported_paths(emulated=True), reason="needs AVX512-BF16"
)
# One register of rows and two, each part full and not, and then several tiles and bands.
ROWS = [1, 2, 3, 4, 15, 16, 17, 31, 32, 33, 65, 300]


@pytest.fixture
def on(make, monkeypatch):
    def backend(path, width, **more):
        monkeypatch.setenv("HPU_RUNNER_CPU_ISA", path)
        return make(width, **more)

    return backend


def test_it_is_never_chosen_unasked():
    assert "amx" not in _native.supported_paths(emulated=True)[0]


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 31), (70, 64), (150, 1100)])
def test_bfloat16_products_are_right_and_have_the_same_bits_in_any_batch(on, rng, outputs, inputs):
    spec, x = projection(rng, outputs, inputs, bias=True), normal(rng, max(ROWS), inputs)
    single, backend = on("amx_emulated", "bfloat16", threads=1), on("amx_emulated", "bfloat16")
    linear = single.linear(spec)
    alone = np.concatenate([run(single, linear, row[None]) for row in x])
    np.testing.assert_allclose(alone, cpu.project(spec, x, cpu.to_bfloat16), atol=1e-5)
    linear = backend.linear(spec)
    for rows in ROWS:
        assert_same_bits(run(backend, linear, x[:rows]), alone[:rows])


@pytest.mark.parametrize("width", ["int8", "int4"])
@pytest.mark.parametrize("inputs", [5, 1024, 2100])
def test_integer_products_have_the_bits_of_the_vector_kernels(on, rng, width, inputs):
    gate, up = projection(rng, 70, inputs, bias=True), projection(rng, 70, inputs)
    spec, x = MlpSpec(up, projection(rng, 45, 70), gate), normal(rng, max(ROWS), inputs)
    vectors, backend = on("avx512_vnni", width), on("amx_emulated", width)
    expected, mlp = run(vectors, vectors.mlp(spec), x), backend.mlp(spec)
    for rows in ROWS:
        assert_same_bits(run(backend, mlp, x[:rows]), expected[:rows])


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_codes_give_the_products_of_their_weights_in_any_batch(on, rng, format):
    backend, spec = on("amx_emulated", "bfloat16"), coded(rng, format, GROUPINGS["of 96"])
    linear, weights = backend.linear(spec), weights_of(spec)
    x = cpu.to_bfloat16(normal(rng, 65, spec.shape[1]))
    result = run(backend, linear, x)
    error = result - cpu.project(Projection(weights, spec.bias), x)
    assert (abs(error) <= 5e-6 * (abs(x) @ abs(weights).T + 1)).all()
    for rows in (1, 17):
        assert_same_bits(run(backend, linear, x[:rows]), result[:rows])


def test_projections_of_heads_read_two_panels_a_task(on, rng):
    backend, x = on("amx_emulated", "bfloat16"), normal(rng, 5, 3, 40)
    weights = cpu.to_bfloat16(normal(rng, 3, 150, 40))
    expected = np.einsum("thi,hoi->tho", np.float64(cpu.to_bfloat16(x)), weights)
    result = run(backend, backend.head_linear(weights), x.reshape(5, -1))
    np.testing.assert_allclose(result, expected.reshape(5, -1), atol=1e-5)


def test_a_refused_permission_is_a_clear_error(on, monkeypatch):
    def refuse(*_):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(_native, "Machine", refuse)
    with pytest.raises(ConfigError, match=r"does not let this process .* amx_emulated path"):
        on("amx_emulated", "int8")
