"""The card has no erf, so its GELU is a fit. Both forms are held to their formulas."""

import math

import numpy as np
import pytest

from hpu_runner.ops import registry
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.hpu import activations
from hpu_runner.verify.bench import limits_for
from tests.support.card_tensors import BF16, get, put

FIT = 3e-5  # as activations.py states it
FORMULAS = {
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


@pytest.fixture(scope="module")
def device():
    return registry.create_backend("sim", BackendOptions(limits_for(16), "bfloat16"))._device


def largest_error(device, coefficients, formula):
    x = np.linspace(-12, 12, 24_001, dtype=np.float32)[None]
    got = get(activations._gelu(device, put(x), coefficients))
    return abs(got - FORMULAS[formula](x.astype(np.float64))).max()


@pytest.mark.parametrize(("name", "bound"), [("gelu", FIT), ("gelu_tanh", 2e-6)])
def test_before_rounding_it_is_within_the_stated_bound(device, name, bound):
    assert largest_error(device, activations._GELU[name], name) < bound


def test_that_bound_tells_the_tanh_form_from_the_fit(device):
    assert largest_error(device, activations._GELU["gelu_tanh"], "gelu") > 10 * FIT


@pytest.mark.parametrize("name", FORMULAS)
def test_every_finite_bfloat16_is_right_to_one_rounding(device, name):
    """That takes in the large values, at which the polynomial would change its sign."""
    x = (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32)
    x = x[np.isfinite(x)][None]
    got = get(activations.activate(device, name, put(x, BF16)))
    np.testing.assert_allclose(got, FORMULAS[name](x.astype(np.float64)), rtol=2**-8, atol=FIT)
