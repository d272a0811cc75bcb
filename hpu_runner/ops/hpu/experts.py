"""Routed experts in the vendor's ops, so that no shape depends on the routing."""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from hpu_runner.errors import ConfigError
from hpu_runner.ops.hpu.device import Device, bfloat16
from hpu_runner.ops.hpu.layers import pack_gate_up
from hpu_runner.ops.hpu.routing import Route
from hpu_runner.ops.specs import ExpertsSpec

_EXPERT_ALIGNMENT = 64  # values: the op takes each expert's weights at a multiple of 128 bytes
_MOST_EXPERTS = 510  # each is two of the 1,024 tensors in a launch, and the plugin never counts
EXPERT_CHUNK = 64  # FastDeploy's; it tunes the op's tiling and not its result


class FusedExperts:
    """A softmax router and its experts in one op."""

    def __init__(self, device: Device, spec: ExpertsSpec) -> None:
        _check_count(spec, _MOST_EXPERTS)
        width, hidden = spec.experts[0].up.shape
        width += -width % (_EXPERT_ALIGNMENT // np.gcd(hidden, _EXPERT_ALIGNMENT))
        gate_up = np.zeros((len(spec.experts), hidden, 2 * width), np.uint16, like=spec.router)
        down = np.zeros((len(spec.experts), width, hidden), np.uint16, like=spec.router)
        for at, expert in enumerate(spec.experts):
            gate_up[at] = pack_gate_up(expert, width)
            down[at, : expert.up.shape[0]] = bfloat16(expert.down.widened()).T

        self._op = device.vendor.fused_gate_moe
        self._arguments = (
            *router_arguments(device, spec),
            device.put(gate_up),
            device.put(down),
            spec.top_k,
            spec.normalize,
            False,  # permuted_weights
            "silu",
            spec.first_expert,
            spec.first_expert + len(spec.experts) - 1,
            EXPERT_CHUNK,
        )

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = self._op(x, *self._arguments)
        return result


class RoutedExperts:
    """Any router, from ordinary kernels, and then its experts in one op."""

    def __init__(self, device: Device, spec: ExpertsSpec) -> None:
        _check_count(spec, _MOST_EXPERTS - 1)  # this op has a second result
        self._route, self._op = Route(device, spec), device.vendor.mixture_of_experts
        self._arguments = (
            [device.put(pack_gate_up(mlp, mlp.up.shape[0])) for mlp in spec.experts],
            [device.weight(mlp.down.widened().T) for mlp in spec.experts],
            False,  # permuted_weights
            "silu",
            spec.first_expert,
            spec.first_expert + len(spec.experts) - 1,
            False,  # measurement_mode
            EXPERT_CHUNK,
        )

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = self._op(x, *self._route.choose(x), *self._arguments)[0]
        return result


def router_arguments(device: Device, spec: ExpertsSpec) -> tuple[Tensor, Tensor | None]:
    """The weights and the bias of the router within the vendor's op."""
    bias = spec.routing_bias
    # A bias may choose experts whose shares all round to zero, and those have no sum to share.
    device.stays_finite &= bias is None or not spec.normalize
    weights = device.put(spec.router.T.astype(np.float32))
    return weights, None if bias is None else device.put(bias.astype(np.float32)[None])


def _check_count(spec: ExpertsSpec, most: int) -> None:
    if len(spec.experts) > most:
        raise ConfigError(
            f"a rank would hold {len(spec.experts)} experts, and one launch on a Gaudi takes "
            f"{most}: spread them over more ranks, with enable_expert_parallel"
        )
