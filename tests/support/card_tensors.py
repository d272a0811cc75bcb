"""NumPy arrays to and from the simulated card."""

import ml_dtypes
import numpy as np
import paddle

from hpu_runner.ops.sim.plugin import DEVICE_TYPE

BF16 = ml_dtypes.bfloat16
PLACE = paddle.CustomPlace(DEVICE_TYPE, 0)


def put(values, dtype=None):
    values = np.array(values, dtype, order="C")
    return paddle.to_tensor(values.view(np.uint16) if values.dtype == BF16 else values, place=PLACE)


def get(tensor):
    values = tensor.numpy()
    return values.view(BF16).astype(np.float32) if values.dtype == np.uint16 else values


def normal(rng, *shape, scale=1.0):
    """float64 values that bfloat16 holds exactly."""
    return (rng.standard_normal(shape) * scale).astype(BF16).astype(np.float64)


def assert_close(tensor, expected, roundings):
    """Within so many bfloat16 roundings of the largest expected value."""
    actual = get(tensor)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 0, roundings * 2**-8 * np.abs(expected).max())
