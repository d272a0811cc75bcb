"""A checkpoint's tensors under their stored names, each checked before it is read."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from hpu_runner.errors import ModelError
from hpu_runner.models.files.tensor_files import DTYPES, MappedTensors, Stored
from hpu_runner.models.tensor_layout import TensorLayout
from hpu_runner.ops.specs import Weights

_FLOATS = tuple(DTYPES)


class TensorSource:
    """The tensors of a folder. It notes which of them nobody has asked for."""

    def __init__(self, folder: Path, tensors: Mapping[str, Stored], layout: TensorLayout) -> None:
        self.tensors = tensors
        self._folder, self._layout = folder, layout
        self._files = MappedTensors()
        self._unread = set(tensors)

    def find(self, name: str) -> Stored | None:
        stored = self.tensors.get(name)
        return stored and stored._replace(dtype=self._layout.dtype(stored.dtype))

    def check(
        self,
        name: str,
        shape: tuple[int, ...] | None,
        dtypes: Collection[str] = _FLOATS,
        *,
        any_unit_axes: bool = False,
    ) -> Stored:
        """`any_unit_axes` overlooks axes of length 1, on which quantizers do not agree."""
        stored = self.find(name)
        if stored is None:
            raise ModelError(f"{self._folder} lacks the tensor {name}")
        if stored.dtype not in dtypes:
            wanted = f"quantization_config implies {' or '.join(dtypes)}"
            if dtypes == _FLOATS:
                wanted = "only float32, float16 and bfloat16 weights are read there"
            raise self.bad(name, f"is {stored.dtype}; {wanted}")
        if shape is not None and stored.shape != shape:
            found, implied = ([n for n in each if n != 1] for each in (stored.shape, shape))
            if found != implied or not any_unit_axes:
                problem = f"has the shape {list(stored.shape)}, but config.json implies"
                raise self.bad(name, f"{problem} {list(shape)}")
        self._unread.discard(name)
        return stored

    def view(self, stored: Stored) -> Weights:
        return self._files.view(stored)

    def bad(self, name: str, problem: str) -> ModelError:
        return ModelError(f"tensor {name} in {self.tensors[name].path} {problem}")

    def refuse_unread(self, harmless: str) -> None:
        surplus = sorted(name for name in self._unread if not re.fullmatch(harmless, name))
        if surplus:
            more = f" and {len(surplus) - 3} more" if len(surplus) > 3 else ""
            raise ModelError(
                f"{self._folder} has tensors that config.json has no place for: "
                f"{', '.join(surplus[:3])}{more}"
            )
