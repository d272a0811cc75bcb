"""From a matrix's packed tensors to a `Projection`, reading this rank's part of them alone."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from hpu_runner.errors import ModelError
from hpu_runner.models.files.tensor_files import ALL_DTYPES, Stored
from hpu_runner.models.quantization.scheme import FLOATS, Matrix, Maximum, Packing, Part
from hpu_runner.models.tensor_source import TensorSource
from hpu_runner.ops.formats import CODE_DTYPES, Format, Scales, Weights
from hpu_runner.ops.specs import Projection
from hpu_runner.ops.weightless import Weightless

_MIDDLE_OF_INT4 = np.int8(8)


class Outline(NamedTuple):
    """What is known of a rank's quantized matrix before any value is read."""

    format: Format
    outputs: int
    columns: range
    group_size: int
    reordered: bool
    has_zero_points: bool

    @classmethod
    def of(cls, matrix: Matrix, packing: Packing) -> Outline:
        zeros = packing.format == "int4" or packing.zero_points is not None
        size = min(packing.tile[1], matrix.shape[1])
        return cls(packing.format, len(matrix.rows), matrix.columns, size, packing.reordered, zeros)


@cache
def weightless(
    outline: Outline, has_input_max: bool = False, has_output_max: bool = False
) -> Projection:
    """A projection without codes, whose groups are out of order where the real ones are."""
    groups = _runs(outline.columns, outline.group_size)
    groups -= groups[0]
    grid = outline.outputs, int(groups[-1]) + 1
    codes = Weightless((outline.outputs, len(groups)), CODE_DTYPES[outline.format])
    scales = Scales(
        np.broadcast_to(np.float32(1), grid),
        groups[::-1] if outline.reordered else groups,
        np.broadcast_to(np.int8(0), grid) if outline.has_zero_points else None,
        1.0 if has_input_max else None,
        1.0 if has_output_max else None,
    )
    return Projection(cast("Weights", codes), scales=scales)


def check_headers(source: TensorSource, matrix: Matrix, packing: Packing) -> None:
    _check(source, matrix, packing.codes, (1, 1))
    for part in filter(None, (packing.scales, packing.zero_points)):
        _check(source, matrix, part, packing.tile)
    if packing.group_index:
        source.check(packing.group_index, matrix.shape[1:], ("I32",))


def unpack(
    source: TensorSource, matrix: Matrix, packing: Packing, maxima: tuple[Maximum, Maximum]
) -> Projection:
    codes = _cut(source, matrix, packing.codes, (1, 1), matrix.columns)
    codes = codes.view(CODE_DTYPES[packing.format])
    # NaN has the highest bits of either sign. This finds it without a copy.
    if packing.format == "fp8" and (
        codes.view(np.int8).max() == 127 or codes.view(np.uint8).max() == 255
    ):
        raise source.bad(packing.codes.name, "has a weight that is NaN")

    groups = _groups(source, matrix, packing)
    used = range(int(groups.min()), int(groups.max()) + 1)
    grid = len(matrix.rows), len(used)
    factors = _factors(_cut(source, matrix, packing.scales, packing.tile, used))
    if not np.isfinite(factors).all():
        raise source.bad(packing.scales.name, "has a scale that is NaN or infinite")
    zero_points = np.broadcast_to(_MIDDLE_OF_INT4, grid) if packing.format == "int4" else None
    if packing.zero_points:
        stored = _cut(source, matrix, packing.zero_points, packing.tile, used)
        zero_points = np.broadcast_to(stored.view(np.int8), grid)
    inputs, outputs = (_maximum(source, matrix, maximum) for maximum in maxima)
    groups = groups - np.int32(used.start)
    return Projection(
        codes, scales=Scales(np.broadcast_to(factors, grid), groups, zero_points, inputs, outputs)
    )


def _runs(columns: range, size: int) -> NDArray[np.int32]:
    return (np.arange(columns.start, columns.stop) // size).astype(np.int32)


def _groups(source: TensorSource, matrix: Matrix, packing: Packing) -> NDArray[np.int32]:
    """The group of each of this rank's inputs."""
    if packing.group_index:
        stored = source.check(packing.group_index, matrix.shape[1:], ("I32",))
        groups = np.array(source.view(stored)[_slice(matrix.columns)])
        count = -(-matrix.shape[1] // packing.tile[1])
        if groups.min() >= 0 and groups.max() < count:
            return groups
        if not (groups == -1).all():  # which is how compressed-tensors says that it has no order
            raise source.bad(packing.group_index, f"names a group outside 0 to {count - 1}")
    return _runs(matrix.columns, packing.tile[1])


def _factors(stored: Weights) -> NDArray[np.float32]:
    if stored.dtype == np.uint8:  # E8M0, whose highest code is NaN
        powers = np.append(np.exp2(np.arange(-127.0, 128)), np.nan)
        return powers.astype(np.float32)[stored]
    return stored.astype(np.float32)


def _maximum(source: TensorSource, matrix: Matrix, maximum: Maximum) -> float | None:
    name = next((name for name in maximum.names if source.find(name)), None)
    if name is None:
        return None
    stored = source.check(name, None, FLOATS)
    values = source.view(stored)[...].astype(np.float64)
    if matrix.expert and stored.shape[:1] == matrix.expert[1:]:
        values = values[matrix.expert[0]]
    if not values.size or not np.isfinite(values).all() or values.min() < 0:
        raise source.bad(name, "has a scale that is NaN, infinite or negative")
    return float(values.max()) * maximum.unit


def _in_a_word(part: Part) -> int:
    return 8 * ALL_DTYPES[part.dtypes[0]].itemsize // part.bits if part.bits else 1


def _check(
    source: TensorSource, matrix: Matrix, part: Part, tile: tuple[int, int]
) -> tuple[Stored, tuple[int, ...]]:
    """The part's tensor, and its shape as a matrix or a stack of them."""
    sizes = [-(-size // each) for size, each in zip(matrix.shape, tile, strict=True)]
    sizes[part.packed_axis] = -(-sizes[part.packed_axis] // _in_a_word(part))
    stack = matrix.expert[1:] if matrix.expert else ()
    shape = stored = (*stack, *(sizes[::-1] if part.transposed else sizes))
    if block := part.words_in_block:
        if shape[-1] % block:
            raise ModelError(f"the {matrix.shape[1]} inputs of {matrix.name} are not whole blocks")
        stored = (*shape[:-1], shape[-1] // block, block)
    return source.check(part.name, stored, part.dtypes, any_unit_axes=True), shape


def _cut(
    source: TensorSource, matrix: Matrix, part: Part, tile: tuple[int, int], columns: range
) -> Weights:
    """-> [rows, columns], in tiles of inputs; or one row, if a single tile holds them all."""
    stored, shape = _check(source, matrix, part, tile)
    rows, height = matrix.rows, tile[0]
    tiles = rows if height == 1 else range(rows[0] // height, rows[-1] // height + 1)
    wanted, axis, count = [tiles, columns], part.packed_axis, _in_a_word(part)
    run = wanted[axis]
    if part.bits:
        wanted[axis] = range(run[0] // count, run[-1] // count + 1)
    index = map(_slice, wanted[::-1] if part.transposed else wanted)
    whole = source.view(stored._replace(shape=shape))
    values: Weights = whole[(*(matrix.expert[:1] if matrix.expert else ()), *index)]
    values = values.T if part.transposed else values
    if part.bits:
        first = run[0] % count
        own = slice(first, first + run[-1] - run[0] + 1, run.step)
        values = _split(values, part)[:, own] if axis else _split(values, part)[own]
    if part.offset:
        values = values.view(np.uint8) + np.uint8(part.offset)
    if height > 1 and len(tiles) > 1:
        values = values[np.array(rows) // height - tiles.start]
    return values


def _split(words: Weights, part: Part) -> NDArray[np.uint8]:
    """[out, in] words -> a byte for each value. Rows come out contiguous, for a fast packing."""
    words = np.require(words, requirements=("C", "A"))
    if part.word_offset:
        words = words.view(np.uint32) + np.uint32(part.word_offset)
    values = packed = words.view(np.uint8)
    if part.packed_axis == 1:  # a word holds several inputs
        if part.bits == 4:
            wide = packed.astype("<u2")
            values = ((wide | wide << 4) & 0x0F0F).view(np.uint8)
        return values
    values = np.ascontiguousarray(packed.reshape(*words.shape, -1).transpose(0, 2, 1))
    if part.bits == 4:
        values = np.stack([values & 15, values >> 4], axis=2)
    values = values.reshape(len(words), -1, words.shape[1])  # [out, place in the word, in]
    return (values.take(part.order, axis=1) if part.order else values).reshape(-1, words.shape[1])


def _slice(run: range) -> slice:
    return slice(run.start, run.stop, run.step)
