"""Named tensors, checked against the shape that the config implies and cut to a rank's shard."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpu_runner.models.files.tensor_files import DTYPES, Stored
from hpu_runner.models.quantization import unpacking
from hpu_runner.models.quantization.scheme import Matrix, Maximum, Packing, Scheme
from hpu_runner.models.sharding import split_vocabulary
from hpu_runner.models.tensor_layout import TensorLayout
from hpu_runner.models.tensor_source import TensorSource
from hpu_runner.ops.groups import Group
from hpu_runner.ops.lora import Target
from hpu_runner.ops.specs import NormSpec, Projection, Weights

ALL = slice(None)
_COMPARED_AT_ONCE = 2**21


class WeightReader:
    """One rank's reader of a checkpoint's tensors.

    With `headers_only`, arrays have the right shapes and no data, and no file is touched.
    """

    def __init__(
        self,
        folder: Path,
        tensors: Mapping[str, Stored],
        group: Group,
        *,
        headers_only: bool,
        layout: TensorLayout | None = None,
        scheme: Scheme | None = None,
    ) -> None:
        self._layout = layout or TensorLayout()
        self._source = TensorSource(folder, tensors, self._layout)
        self._group, self._scheme, self._headers_only = group, scheme, headers_only
        self.counts: Counter[str] = Counter()  # floats handed out, by dtype
        self.quantized: Counter[unpacking.Outline] = Counter()  # matrices handed out
        self.widened_count = 0  # codes handed out as floats
        self.head_count = 0  # the weights of the head, or of the table that serves as it
        self.is_target: Callable[[Target], bool] | None = None  # which matrices adapters update

    def __contains__(self, name: str) -> bool:
        return self._layout.place(name, 0).name in self._source.tensors

    def tensor(self, name: str, *shape: int, part: tuple[int | slice, ...] = (ALL,)) -> Weights:
        whole = self._view(name, shape)
        # Older files, such as GPT-2's, start their data at any byte; only those cost a copy.
        values: Weights = np.require(whole[part], requirements="A")
        self.counts[values.dtype.name] += values.size
        return values

    def norm(self, name: str, size: int, eps: float, *, centered: bool = False) -> NormSpec:
        bias = self.tensor(f"{name}.bias", size) if centered else None
        return NormSpec(self.tensor(f"{name}.weight", size), eps, centered, bias)

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        rows: slice = ALL,
        columns: slice = ALL,
        transposed: bool = False,
        expert: tuple[int, int] | None = None,
    ) -> Projection:
        """Part of the matrix whose floats are called `name`, in whatever format it is stored.

        Those are `transposed` if they are [in, out]. `expert` is an index in a stack of matrices,
        and the length of that.
        """
        lora = self._target(name, outputs, inputs, rows, columns)
        if packed := self._packed(name, outputs, inputs, rows, columns, transposed, expert):
            self.quantized[unpacking.Outline.of(*packed)] += 1
            return replace(self._unpack(*packed), lora=lora)
        index, count = (expert[:1], expert[1:]) if expert else ((), ())
        if transposed:
            weight = self.tensor(name, *count, inputs, outputs, part=(*index, columns, rows)).T
        else:
            weight = self.tensor(name, *count, outputs, inputs, part=(*index, rows, columns))
        return Projection(weight, lora=lora)

    def floats(self, name: str, outputs: int, inputs: int, *, rows: slice = ALL) -> Weights:
        """The `rows` of a matrix that ops take as floats alone. A quantized one is widened."""
        packed = self._packed(name, outputs, inputs, rows)
        if packed is None:
            return self.tensor(name, outputs, inputs, part=(rows,))
        values = self._unpack(*packed).widened()
        self.widened_count += values.size
        return values

    def linear(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, rows: slice = ALL
    ) -> Projection:
        """The `rows` of a projection's output."""
        spec = self.matrix(f"{name}.weight", outputs, inputs, rows=rows)
        if not bias:
            return spec
        return replace(spec, bias=self.tensor(f"{name}.bias", outputs, part=(rows,)))

    def summed_linear(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, columns: slice = ALL
    ) -> Projection:
        """A projection of the `columns` of its input, whose results the ranks add up."""
        spec = self.matrix(f"{name}.weight", outputs, inputs, columns=columns)
        return replace(spec, bias=self.once(f"{name}.bias", outputs)) if bias else spec

    def once(self, name: str, *shape: int) -> Weights | None:
        """A term of a sum over the ranks, so the first rank alone gets it."""
        return self.tensor(name, *shape) if self._group.rank == 0 else None

    def vocabulary(self, name: str, vocab_size: int, hidden: int) -> Weights:
        """This rank's rows of a table with one per token, padded with zeros."""
        rows = split_vocabulary(vocab_size, self._group)
        return self._padded(self.floats(name, vocab_size, hidden, rows=rows), rows)

    def head(self, table: str, vocab_size: int, hidden: int, *, tied: bool) -> Projection | None:
        """The output head, or None where it is the token table named `table`.

        A stored head that differs from the table wins over `tied`, as it does in transformers.
        """
        name, rows = "lm_head.weight", split_vocabulary(vocab_size, self._group)
        self.head_count = len(range(vocab_size)[rows]) * hidden
        if tied and not self._has_own_head(name, table, vocab_size, hidden):
            return None
        spec = self.matrix(name, vocab_size, hidden, rows=rows)
        scales = spec.scales and spec.scales.of_outputs(lambda table: self._padded(table, rows))
        return Projection(self._padded(spec.weight, rows), scales=scales)

    def refuse_unread(self, harmless: str) -> None:
        """Every tensor must have been read, but for those whose whole name matches `harmless`."""
        if self._scheme:
            harmless += f"|{self._scheme.harmless_tensors}"
        self._source.refuse_unread(harmless)

    def _packed(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: slice = ALL,
        columns: slice = ALL,
        transposed: bool = False,
        expert: tuple[int, int] | None = None,
    ) -> tuple[Matrix, Packing] | None:
        """How a matrix is stored, if it is quantized. Where no tensor says, config.json does."""
        if self._scheme is None:
            return None
        place = self._layout.place(name, outputs)
        stored = self._source.find(place.name)
        if stored and stored.dtype in DTYPES:
            return None
        matrix = Matrix(
            place.name,
            name.removesuffix(".weight").rpartition(".")[2],
            (place.before + outputs + place.after, inputs),
            range(place.before, place.before + outputs)[rows],
            range(inputs)[columns],
            transposed or place.transposed,
            expert,
        )
        packing = self._scheme.packing(matrix, self._source.tensors)
        if packing and (packing.codes.name in self._source.tensors or self._scheme.covers(matrix)):
            return matrix, packing
        return None

    def _unpack(self, matrix: Matrix, packing: Packing) -> Projection:
        assert self._scheme
        maxima = self._scheme.maxima(matrix)
        if self._headers_only:
            self._check_packing(matrix, packing)
            outline = unpacking.Outline.of(matrix, packing)
            return unpacking.weightless(outline, *map(self._stores, maxima))
        return unpacking.unpack(self._source, matrix, packing, maxima)

    def _stores(self, maximum: Maximum) -> bool:
        return any(name in self._source.tensors for name in maximum.names)

    def _check_packing(self, matrix: Matrix, packing: Packing) -> None:
        unpacking.check_headers(self._source, matrix, packing)

    def _target(
        self, name: str, outputs: int, inputs: int, rows: slice, columns: slice
    ) -> Target | None:
        if self.is_target is None:
            return None
        stored, before, after, _ = self._layout.place(name, outputs)
        part = range(before, before + outputs)[rows], range(inputs)[columns]
        target = Target(stored.removesuffix(".weight"), (before + outputs + after, inputs), *part)
        return target if self.is_target(target) else None

    def _padded(self, table: Weights, rows: slice) -> Weights:
        padding = rows.stop - rows.start - len(table)
        return (
            np.pad(table, ((0, padding), (0, 0))) if padding and not self._headers_only else table
        )

    def _view(self, name: str, shape: tuple[int, ...]) -> Weights:
        place = self._layout.place(name, shape[0])
        fused = (place.before + shape[0] + place.after, *shape[1:])
        stored = self._source.check(place.name, fused[::-1] if place.transposed else fused)
        if self._headers_only:
            return np.broadcast_to(np.zeros((), DTYPES[stored.dtype]), shape)
        values = self._source.view(stored)
        return (values.T if place.transposed else values)[place.before : place.before + shape[0]]

    def _has_own_head(self, name: str, table: str, vocab_size: int, hidden: int) -> bool:
        if self._packed(name, vocab_size, hidden):
            return True
        if name not in self:
            return False
        is_quantized = self._packed(table, vocab_size, hidden) is not None
        return is_quantized or not self._is_copy(name, table, vocab_size, hidden)

    def _is_copy(self, name: str, original: str, *shape: int) -> bool:
        alike = self._view(name, shape).dtype == self._view(original, shape).dtype
        if self._headers_only or not alike:
            return alike
        rows = split_vocabulary(shape[0], self._group)
        step = math.ceil(_COMPARED_AT_ONCE / shape[1])
        for start in range(0, rows.stop - rows.start, step):
            # Fresh views each time, so that the pages already compared are let go.
            views = self._view(name, shape), self._view(original, shape)
            a, b = (view[rows][start : start + step].tobytes() for view in views)
            if a != b:
                return False
        return True
