"""All seats' LoRA factors, one of them inside the weights that they update.

An update is x @ A.T @ B.T. With B as further rows of a weight, an op that is given x @ A.T beside x
adds the update itself. With A as further columns, it gives x @ A.T beside its result.
T: tokens. S: seats. K: a seat's rows or columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.device import Array, Device, bfloat16
from hpu_runner.ops.lora import Adapter, LoraLimits
from hpu_runner.ops.specs import Projection

# Does to a part's [out, rank] what packing did to its weights.
Fold: TypeAlias = Callable[[int, Array], Array]


class Matrix(Protocol):
    """What holds a weight on the card, which the factors replace with a wider one."""

    weight: Tensor  # [in, out]
    scales: fp8.Scales


class InputFactors:
    """For `parts` that share an input, and lie side by side in one matrix or each in its own.

    `weights` are the matrices with B below them, [in + S * K, out]. Each keeps a view of the rest.
    """

    def __init__(
        self,
        device: Device,
        limits: LoraLimits,
        parts: Sequence[Projection],
        matrices: Sequence[Matrix],
        fold: Fold | None = None,
    ) -> None:
        self._device, self._rank, self._fold = device, limits.rank, fold
        self._targets = [part.lora for part in parts]
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)]).tolist()
        self.each, self._inputs = len(parts) * limits.rank, parts[0].shape[1]
        self.a = _zeros(device, [limits.seats * self.each, self._inputs])
        self._descales = [_descale(device, matrix) for matrix in matrices]
        self.weights = [_grown(device, matrix.weight, self.a.shape[0], 0) for matrix in matrices]
        for matrix, weight in zip(matrices, self.weights, strict=True):
            matrix.weight = weight[: self._inputs]

    def put(self, seat: int, adapter: Adapter) -> None:
        a, b = (np.zeros((self.each, width), "f4") for width in (self._inputs, self._starts[-1]))
        for at, target in enumerate(self._targets):
            if factors := target and adapter.get(target):
                rows = slice(at * self._rank, at * self._rank + len(factors.a))
                own = factors.scaled_b()
                own = self._fold(at, own).view(ml_dtypes.bfloat16) if self._fold else own
                descale = self._descales[at % len(self._descales)]
                b[rows, self._starts[at] : self._starts[at + 1]], gains = _fitted(own.T, descale)
                a[rows] = gains * factors.a
        first = seat * self.each
        _write(self._device, self.a, first, a, 0)
        pieces = np.split(b, self._starts[1 : len(self.weights)], axis=1)
        for weight, piece in zip(self.weights, pieces, strict=True):
            _write(self._device, weight, self._inputs + first, piece, 0)


class OutputFactors:
    """For a matrix that only a fused op can multiply by. It becomes [in, out + S * K].

    K is twice the rank, as in the input of an MLP, whose result has to be as wide. So the last
    column is always zero.
    """

    def __init__(
        self, device: Device, limits: LoraLimits, part: Projection, matrix: Matrix
    ) -> None:
        self._device, self._target, self._descale = device, part.lora, _descale(device, matrix)
        self.each, (self.outputs, self._inputs) = 2 * limits.rank, part.shape
        self.b = _zeros(device, [limits.seats * self.each, self.outputs])
        matrix.weight = self._weight = _grown(device, matrix.weight, self.b.shape[0], 1)

    def put(self, seat: int, adapter: Adapter) -> None:
        a, b = (np.zeros((self.each, width), "f4") for width in (self._inputs, self.outputs))
        if factors := self._target and adapter.get(self._target):
            rows = slice(len(factors.a))
            a[rows], gains = _fitted(factors.a, self._descale)
            b[rows] = gains * factors.scaled_b().T
        _write(self._device, self.b, seat * self.each, b, 0)
        _write(self._device, self._weight, self.outputs + seat * self.each, a.T, 1)


def _fitted(factor: Array, descale: float | None) -> tuple[Array, Array]:
    """`factor` [rank, n] as a weight holds it, and what the other one's rows are multiplied by.

    In FP8 each row fills the range of the codes. That keeps the most of its values, and for B it
    makes x @ A.T as small as can be, which must stay within the range of x.
    """
    factor = factor.astype(np.float32)
    if descale is None:
        return factor, np.ones((1, 1), np.float32)
    steps = abs(factor).max(axis=1, keepdims=True) / fp8.FP8_MAX
    return factor / np.where(steps > 0, steps, 1), steps / descale


def _descale(device: Device, matrix: Matrix) -> float | None:
    descale = matrix.scales[1]
    return None if descale is None else float(device.fetch(descale)[0])


def _zeros(device: Device, shape: Sequence[int], *, in_fp8: bool = False) -> Tensor:
    zeros = paddle.full([*shape], 0.0, "uint8" if in_fp8 else "bfloat16", device=device.place)
    return zeros.view(fp8.FP8) if in_fp8 else zeros


def _grown(device: Device, weight: Tensor, extra: int, axis: int) -> Tensor:
    """`weight`, followed by zeros along `axis`."""
    shape = [size + extra * (at == axis) for at, size in enumerate(weight.shape)]
    grown = _zeros(device, shape, in_fp8=weight.dtype == fp8.FP8)
    device.vendor.index_copy_(grown, device.arange(weight.shape[axis]), weight, axis)
    return grown


def _write(device: Device, matrix: Tensor, first: int, values: Array, axis: int) -> None:
    end = first + values.shape[axis]
    index = device.constant(("range", first, end), lambda: np.arange(first, end, dtype=np.int32))
    in_fp8 = matrix.dtype == fp8.FP8
    bits = (
        fp8.put_codes(device, fp8.codes_of(values)) if in_fp8 else device.upload(bfloat16(values))
    )
    device.vendor.index_copy_(matrix, index, bits, axis)
