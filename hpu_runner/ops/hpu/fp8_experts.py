"""Routed experts in the vendor's FP8 ops. H: hidden size. I: an expert's width."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.device import Array, Device, bfloat16
from hpu_runner.ops.hpu.experts import EXPERT_CHUNK, router_arguments
from hpu_runner.ops.hpu.nan_guard import without_nan
from hpu_runner.ops.hpu.routing import Route
from hpu_runner.ops.specs import ExpertsSpec, MlpSpec, Projection

_IN_A_LAUNCH = 200  # each expert is five of a launch's 1,024 tensors
_ALIGNMENT = 128  # bytes, of each expert's part of a stack
_LONE_SCALE = (1, _ALIGNMENT // 2)  # how a stack holds one bfloat16 for an expert


class Fp8Experts:
    """With `fused_router`, the op has a softmax router of its own."""

    def __init__(self, device: Device, spec: ExpertsSpec, *, fused_router: bool) -> None:
        self._device = device
        self._route = None if fused_router else Route(device, spec)
        self._router = router_arguments(device, spec) if fused_router else ()
        maxima = [_input_max(mlp.up) for mlp in spec.experts]
        self._multiplier = self._descale = None
        if all(maxima):
            multiplier = fp8.multiplier(max(maxima))
            self._multiplier = fp8.scale(device, multiplier)
            self._descale = fp8.scale(device, 1 / multiplier)
        else:  # a step of zeros would find a scale of zero, and so make NaN
            device.stays_finite &= not device.has_zero_token

        self._launches: list[tuple[Any, ...]] = []  # the arguments after the routing
        launches = -(-len(spec.experts) // _IN_A_LAUNCH)
        for run in np.array_split(np.arange(len(spec.experts)), launches):
            gate_up, down, *scales = _stacks(device, [spec.experts[at] for at in run])
            ends = (spec.first_expert + int(run[0]), spec.first_expert + int(run[-1]))
            settings = (False, "silu", *ends)  # the first is permuted_weights
            if fused_router:
                arguments = (gate_up, down, self._multiplier, *scales, spec.top_k, spec.normalize)
                self._launches.append((*arguments, *settings, EXPERT_CHUNK))
            else:
                lists = map(_unstacked, (gate_up, down, *scales))
                self._launches.append((*lists, *settings, scales[0] is None, EXPERT_CHUNK))

    def __call__(self, x: Tensor) -> Tensor:
        return functools.reduce(paddle.add, self._shares(x))

    def _shares(self, x: Tensor) -> Iterator[Tensor]:
        """Each launch's term of the sum."""
        device, vendor = self._device, self._device.vendor
        if self._multiplier is None:  # one token's NaN would become the scale of all
            x = without_nan(device, x)
        if self._route is None:
            return (vendor.fused_gate_moe_fp8(x, *self._router, *each) for each in self._launches)
        if self._multiplier is None:
            codes, descale = vendor.fused_quant(x)
        else:
            codes, descale = fp8.convert(device, x, self._multiplier.reshape([1, 1])), self._descale
        routing = self._route.choose(x)
        return (
            vendor.mixture_of_experts_fp8(codes, *routing, gate_up, down, descale, *rest)
            for gate_up, down, *rest in self._launches
        )


def _input_max(spec: Projection) -> float:
    """0 where the op is to find it."""
    return (spec.fp8 and spec.fp8.input_max) or 0.0


def _stacks(device: Device, experts: Sequence[MlpSpec]) -> tuple[Tensor | None, ...]:
    """Weights [H, 2 * I] and [I, H], and the descales of the inner values and of both weights."""
    width, hidden = experts[0].up.shape
    spare = -width % max(_ALIGNMENT // 4, _ALIGNMENT // math.gcd(hidden, _ALIGNMENT))
    by_output = 2 * hidden % _ALIGNMENT == 0
    gate_ups, gate_up_scales, downs, down_scales = [], [], [], []
    for mlp in experts:
        assert mlp.gate
        halves = [fp8.quantize(device, half, by_output=True) for half in (mlp.gate, mlp.up)]
        codes, scales = zip(*halves, strict=True)
        if spare:
            codes = tuple(np.pad(each, ((0, 0), (0, spare))) for each in codes)
            scales = tuple(np.pad(each, (0, spare), constant_values=1) for each in scales)
        gate_ups.append(np.concatenate(codes, 1))
        gate_up_scales.append(np.concatenate(scales))
        down, descales = fp8.quantize(device, mlp.down, by_output=by_output)
        downs.append(np.pad(down, ((0, spare), (0, 0))) if spare else down)
        down_scales.append(descales if by_output else np.full(_LONE_SCALE, descales))

    def put(scales: Sequence[Array]) -> Tensor:
        return device.upload(bfloat16(np.stack(scales)))

    maxima, inner = [_input_max(mlp.down) for mlp in experts], None
    if all(maxima):
        inner = put([np.full(_LONE_SCALE, 1 / fp8.multiplier(each)) for each in maxima])
    weights = (fp8.put_codes(device, np.stack(each)) for each in (gate_ups, downs))
    return (*weights, inner, put(gate_up_scales), put(down_scales))


def _unstacked(stack: Tensor | None) -> list[Tensor] | None:
    """A view for each expert."""
    if stack is None:
        return None
    if stack.dtype != fp8.FP8 and stack.ndim == 3:  # lone scales
        flat = stack.reshape([-1])
        return [flat[at : at + 1] for at in range(0, flat.shape[0], stack.shape[2])]
    return [stack[at] for at in range(stack.shape[0])]
