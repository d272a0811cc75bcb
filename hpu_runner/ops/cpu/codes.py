"""A quantized checkpoint's codes, laid out as the kernels take them: in even groups of inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats, Ints
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.formats import CODE_DTYPES
from hpu_runner.ops.specs import Projection

_BLOCK = 32  # inputs; a kernel's group is whole blocks
_MOST_IN_INT8 = 128  # activations that share a scale, although nothing spreads their outliers

# The values of 4-bit codes, as integers. Those of fp4 are doubled, and its scales halved.
_NIBBLES = np.arange(16, dtype=np.uint8)
_LEVELS = {
    "int4": _NIBBLES.view(np.int8),
    "fp4": (_NIBBLES.view(CODE_DTYPES["fp4"]).astype(np.float32) * 2).astype(np.int8),
}


class Codes(NamedTuple):
    """One projection's arrays, contiguous. C: columns. G: groups of them."""

    codes: NDArray[np.uint8]  # [out, C]
    scales: Floats  # [out, G]
    zero_points: NDArray[np.int8]  # [out, G]


def are_alike(parts: Sequence[Projection]) -> bool:
    """Whether these projections of one input can be packed as one."""
    first, *others = parts
    return all(
        part.format == first.format
        and (
            not part.scales or not first.scales or (part.scales.groups == first.scales.groups).all()
        )
        for part in others
    )


def layout_of(spec: Projection, options: BackendOptions) -> CodeLayout | None:
    """None for floats, and for codes that `quantization` has rounded anew."""
    return CodeLayout(spec, options.dtype) if spec.scales and not options.quantization else None


class CodeLayout:
    """How a quantized projection, and those that are alike, are packed. It reads no codes.

    Where a group's inputs are scattered, or are not whole blocks, the columns are the inputs sorted
    by their group, with each group padded.
    """

    def __init__(self, spec: Projection, dtype: str) -> None:
        assert spec.scales
        self._spec_format, self._inputs = spec.format, spec.shape[1]
        self._in_int8 = spec.format in _LEVELS and dtype != "float32"
        self.format = _native.Format["nibbles" if self._in_int8 else f"coded_{dtype}"]

        groups = spec.scales.groups
        sizes = np.bincount(groups)
        padded = -(-sizes // _BLOCK) * _BLOCK
        self._order: Ints | None = None  # the input of each column, or -1
        if (np.diff(groups) < 0).any() or (sizes != padded)[:-1].any():
            by_group = np.argsort(groups, kind="stable")
            padding_before = np.cumsum(padded - sizes) - (padded - sizes)
            self._order = np.full(padded.sum(), -1, np.int32)
            self._order[np.arange(len(groups)) + padding_before[groups[by_group]]] = by_group

        # The last group may be cut short, so it need not be a multiple of the others.
        self._group = math.gcd(*padded[:-1], _MOST_IN_INT8 * self._in_int8) or int(padded[-1])
        self._columns = self._inputs if self._order is None else len(self._order)
        starts = np.arange(0, self._columns, self._group)
        self._source_groups = np.searchsorted(np.cumsum(padded), starts, side="right")

    def row_bytes(self) -> int:
        """What the codes and scales of one output take once they are packed."""
        if self._in_int8:
            return self._columns // 2 + 4 * len(self._source_groups)
        return self._columns + (4 if self._spec_format == "fp8" else 8) * len(self._source_groups)

    def codebook(self) -> _native.Codebook:
        levels = _LEVELS.get(self._spec_format, _LEVELS["int4"]).tolist()
        order = [] if self._order is None else self._order.tolist()
        return _native.Codebook(
            self._group, self._spec_format == "fp8", levels, self._inputs, order
        )

    def arrange(self, spec: Projection) -> Codes:
        assert spec.scales
        codes = np.ascontiguousarray(spec.weight.view(np.uint8))
        if self._order is not None:  # padding repeats a code, which meets an activation of 0
            codes = codes.take(self._order, axis=1)
        scales = spec.scales.factors.take(self._source_groups, axis=1)
        zero_points = np.zeros(scales.shape, np.int8)
        if spec.scales.zero_points is not None:
            zero_points = spec.scales.zero_points.take(self._source_groups, axis=1)
        if spec.format == "fp4":
            scales /= 2
            codes = codes if self._in_int8 else _LEVELS["fp4"].view(np.uint8)[codes]
        return Codes(codes, scales, zero_points)
