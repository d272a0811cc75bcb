"""Named tensors, checked against the shape that the config implies and cut to a rank's shard."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from hpu_runner.errors import ModelError
from hpu_runner.models.files.tensor_files import DTYPES, MappedTensors, Stored
from hpu_runner.models.sharding import split_vocabulary
from hpu_runner.models.tensor_layout import TensorLayout
from hpu_runner.ops.groups import Group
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
    ) -> None:
        self._folder = folder
        self._tensors = tensors
        self._layout = layout or TensorLayout()
        self._group = group
        self._files = None if headers_only else MappedTensors()
        self._unread = set(tensors)
        self.counts: Counter[str] = Counter()  # values handed out, by dtype

    def __contains__(self, name: str) -> bool:
        return self._layout.place(name, 0).name in self._tensors

    def tensor(self, name: str, *shape: int, part: tuple[int | slice, ...] = (ALL,)) -> Weights:
        whole = self._view(name, shape)
        # Older files, such as GPT-2's, start their data at any byte; only those cost a copy.
        values: Weights = np.require(whole[part], requirements="A")
        self.counts[values.dtype.name] += values.size
        return values

    def norm(self, name: str, size: int, eps: float, *, centered: bool = False) -> NormSpec:
        bias = self.tensor(f"{name}.bias", size) if centered else None
        return NormSpec(self.tensor(f"{name}.weight", size), eps, centered, bias)

    def linear(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, rows: slice = ALL
    ) -> Projection:
        """The `rows` of a projection's output."""
        weight = self.tensor(f"{name}.weight", outputs, inputs, part=(rows,))
        return Projection(
            weight, self.tensor(f"{name}.bias", outputs, part=(rows,)) if bias else None
        )

    def summed_linear(
        self, name: str, outputs: int, inputs: int, *, bias: bool = False, columns: slice = ALL
    ) -> Projection:
        """A projection of the `columns` of its input, whose results the ranks add up."""
        weight = self.tensor(f"{name}.weight", outputs, inputs, part=(ALL, columns))
        return Projection(weight, self.once(f"{name}.bias", outputs) if bias else None)

    def once(self, name: str, *shape: int) -> Weights | None:
        """A term of a sum over the ranks, so the first rank alone gets it."""
        return self.tensor(name, *shape) if self._group.rank == 0 else None

    def vocabulary(self, name: str, vocab_size: int, hidden: int) -> Weights:
        """This rank's rows of a table with one per token, padded with zeros."""
        rows = split_vocabulary(vocab_size, self._group)
        table = self.tensor(name, vocab_size, hidden, part=(rows,))
        padding = rows.stop - rows.start - len(table)
        return np.pad(table, ((0, padding), (0, 0))) if padding and self._files else table

    def head(self, table: str, vocab_size: int, hidden: int, *, tied: bool) -> Projection | None:
        """The output head, or None where it is the token table named `table`.

        A stored head that differs from the table wins over `tied`, as it does in transformers.
        """
        name = "lm_head.weight"
        if tied and (name not in self or self._is_copy(name, table, vocab_size, hidden)):
            return None
        return Projection(self.vocabulary(name, vocab_size, hidden))

    def refuse_unread(self, harmless: str) -> None:
        """Every tensor must have been read, but for those whose whole name matches `harmless`."""
        surplus = sorted(name for name in self._unread if not re.fullmatch(harmless, name))
        if surplus:
            more = f" and {len(surplus) - 3} more" if len(surplus) > 3 else ""
            raise ModelError(
                f"{self._folder} has tensors that config.json has no place for: "
                f"{', '.join(surplus[:3])}{more}"
            )

    def _view(self, name: str, shape: tuple[int, ...]) -> Weights:
        place = self._layout.place(name, shape[0])
        fused = (place.before + shape[0] + place.after, *shape[1:])
        stored = self._check(place.name, fused[::-1] if place.transposed else fused)
        if self._files is None:
            return np.broadcast_to(np.zeros((), DTYPES[stored.dtype]), shape)
        values = self._files.view(stored)
        return (values.T if place.transposed else values)[place.before : place.before + shape[0]]

    def _check(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self._tensors.get(name)
        if stored is None:
            raise ModelError(f"{self._folder} lacks the tensor {name}")
        stored = stored._replace(dtype=self._layout.dtype(stored.dtype))
        if stored.dtype not in DTYPES:
            raise ModelError(
                f"tensor {name} in {stored.path} is {stored.dtype}; "
                "only float32, float16 and bfloat16 weights are read"
            )
        if stored.shape != shape:
            raise ModelError(
                f"tensor {name} in {stored.path} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        self._unread.discard(name)
        return stored

    def _is_copy(self, name: str, original: str, *shape: int) -> bool:
        alike = self._view(name, shape).dtype == self._view(original, shape).dtype
        if self._files is None or not alike:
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
