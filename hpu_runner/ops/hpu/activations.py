"""Activation functions from the kernels that the plugin has, which include neither GELU nor erf."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.specs import Activation, ClampedGate

# GELU is x * sigmoid(x * p(x * x)); these are p's coefficients, the highest power first. The tanh
# form is exactly that. The erf form is a fit, within 3e-5 of it.
_GELU = {
    "gelu_tanh": (0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi)),
    "gelu": (-7.03034647e-4, 7.4011299e-2, 1.59501576),
}
_SATURATED = 50.0  # an x * x beyond which the sigmoid is 0 or 1, and the fit would turn back


def activate(device: Device, name: Activation, x: Tensor) -> Tensor:
    if name in _GELU:
        return _gelu(device, x.cast("float32"), _GELU[name]).cast("bfloat16")
    if name == "silu":
        return paddle.nn.functional.silu(x)
    return paddle.nn.functional.relu(x) if name == "relu" else paddle.tanh(x)


def clamped_gate(device: Device, spec: ClampedGate, gate: Tensor, up: Tensor) -> Tensor:
    """g * sigmoid(slope * g) is silu(slope * g) / slope, and `up` takes the division."""
    limit, floor = (device.number(bound, "bfloat16") for bound in (spec.limit, -spec.limit))
    gate = paddle.nn.functional.silu(paddle.scale(paddle.minimum(gate, limit), spec.slope))
    up = paddle.maximum(paddle.minimum(up, limit), floor)
    return gate * paddle.scale(up, 1 / spec.slope, 1 / spec.slope)


def _gelu(device: Device, x: Tensor, coefficients: tuple[float, ...]) -> Tensor:
    # Never x * x: the plugin merges two arguments that share an address, and would
    # cache that graph for every other product of this shape.
    square = paddle.minimum(paddle.scale(x, 1.0) * x, device.number(_SATURATED))
    polynomial = paddle.scale(square, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        polynomial = polynomial * square + device.number(coefficient)
    return x * paddle.nn.functional.sigmoid(polynomial * x)
