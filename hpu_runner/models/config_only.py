"""A checkpoint made from config.json alone. Its matrices have shapes and no values."""

from __future__ import annotations

from pathlib import Path
from typing import Any, cast

import numpy as np

from hpu_runner.errors import ModelError
from hpu_runner.models.architectures.base import Architecture, DecoderOnly
from hpu_runner.models.checkpoint import Checkpoint, read_config, scheme_of
from hpu_runner.models.files.hub import find_config_folder
from hpu_runner.models.files.tensor_files import DTYPES
from hpu_runner.models.quantization.scheme import Matrix, Maximum, Packing
from hpu_runner.models.weight_reader import ALL, WeightReader
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import Weights
from hpu_runner.ops.weightless import Weightless

_DTYPE = DTYPES["BF16"]
_MOST_LAYERS = 1024  # with no files to contradict it, a mistyped count would be read for hours


class ConfigOnlyCheckpoint(Checkpoint):
    """It has every tensor that the architecture needs, quantized or in bfloat16, and no more."""

    has_values = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._architecture, self._config = read_config(folder)
        self._scheme = scheme_of(self._config, folder)
        whole = self._specs(Ranks())
        if isinstance(whole, DecoderOnly) and whole.num_layers > _MOST_LAYERS:
            raise ModelError(
                f"{folder / 'config.json'} has {whole.num_layers:,} layers, and at most "
                f"{_MOST_LAYERS:,} can be taken without their weights"
            )
        whole.read_all()
        self.info = self._describe(whole)

    @classmethod
    def open(cls, model: Any, revision: str | None = None) -> Checkpoint:
        """A local folder, or a Hugging Face name, of which config.json alone is fetched."""
        return cls(find_config_folder(str(model), revision))

    def _specs(
        self, ranks: Ranks, max_len: int = 1, *, headers_only: bool = True
    ) -> Architecture[Any]:
        read = _WeightlessReader(
            self.folder, {}, ranks.tensor, headers_only=True, scheme=self._scheme
        )
        return self._architecture(self._config, read, ranks, max_len)


class _WeightlessReader(WeightReader):
    """Gives any tensor that is asked for, with its shape and no values."""

    def tensor(self, name: str, *shape: int, part: tuple[int | slice, ...] = (ALL,)) -> Weights:
        whole = Weightless(shape, _DTYPE) if len(shape) > 1 else np.zeros(shape, _DTYPE)
        values = cast("Weights", whole[part])
        self.counts[_DTYPE.name] += values.size
        return values

    def _check_packing(self, matrix: Matrix, packing: Packing) -> None:
        """There are no headers to check."""

    def _stores(self, maximum: Maximum) -> bool:
        return bool(maximum.names and self._scheme and self._scheme.has_static_inputs)
