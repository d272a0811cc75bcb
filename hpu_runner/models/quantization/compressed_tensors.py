"""The compressed-tensors library's FP8, int8 and packed int4, as llm-compressor saves them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from hpu_runner.errors import ModelError
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import Fields, NotImplementedFlag, Size
from hpu_runner.models.quantization.floats import ACTIVATION_SCALES, FP8, FP8_MAX, cache_maximum
from hpu_runner.models.quantization.integers import WORDS, GroupSize
from hpu_runner.models.quantization.scheme import (
    TABLES,
    WHOLE,
    Matrix,
    Maximum,
    Packing,
    Part,
    Scheme,
    names_pattern,
)

Layout = Literal["float-quantized", "int-quantized", "naive-quantized", "pack-quantized"]


class _Weights(Fields):
    """How a group's weights are quantized."""

    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: bool | Literal["group", "dynamic", "weight", "static"] = False

    @property
    def tile(self) -> tuple[int, int] | None:
        groups = (1, self.group_size) if self.group_size else None
        tiles = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": groups}
        return tiles.get(self.strategy, self.block_structure)

    @model_validator(mode="after")
    def _check(self) -> _Weights:
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric):
            raise ValueError("of floats, only symmetric ones of 8 bits are implemented")
        if self.tile is None:
            raise ValueError(f"the strategy {self.strategy!r} lacks its size")
        return self


class _Group(Fields):
    """Modules that are quantized alike."""

    targets: tuple[str, ...]
    format: Layout
    weights: _Weights
    input_activations: dict[str, Any] = Field(default_factory=dict)

    @field_validator("weights", mode="before")
    @classmethod
    def _parse_weights(cls, values: Any) -> Any:
        return _Weights.parse(values, "weights") if isinstance(values, dict) else values

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return names_pattern(self.targets)


class CompressedTensors(Scheme):
    """The scheme of compressed-tensors. Groups of modules each have their own format."""

    harmless_tensors = rf"{ACTIVATION_SCALES}|.*\.weight_(shape|zero_point)"

    format: Any = None
    config_groups: dict[str, dict[str, Any]] = Field(default_factory=dict)
    kv_cache_scheme: dict[str, Any] = Field(default_factory=dict)
    sparsity_config: dict[str, Any] = Field(default_factory=dict)
    transform_config: NotImplementedFlag = False

    @cached_property
    def groups(self) -> list[_Group]:
        """Those with quantized weights. Each may have a format of its own."""
        return [
            _Group.parse(values | {"format": values.get("format") or self.format}, name[:80])
            for name, values in self.config_groups.items()
            if values.get("weights")
        ]

    @model_validator(mode="after")
    def _check(self) -> CompressedTensors:
        if (sparse := self.sparsity_config.get("format", "dense")) != "dense":
            raise ValueError(f"sparsity_config: {str(sparse)[:80]!r} is not implemented")
        try:
            names_pattern(name for group in self.groups for name in group.targets)
        except ModelError as error:
            raise ValueError(f"config_groups: {error}") from None
        return self

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing | None:
        group = self._group_of(matrix)
        if group is None:
            return None
        name, weights = matrix.name, group.weights
        assert weights.tile
        codes = Part(name, FP8 if weights.type == "float" else ("I8",), matrix.transposed)
        zero_points = Part(f"{name}_zero_point", ("I8",))
        narrow = group.format == "pack-quantized" and weights.num_bits == 4
        if group.format == "pack-quantized":
            # Packed values are stored above their lowest, and 8-bit ones are signed again here.
            codes = Part(
                f"{name}_packed", WORDS, bits=weights.num_bits, offset=0 if narrow else 128
            )
            if weights.strategy in ("group", "channel"):
                zero_points = codes._replace(name=zero_points.name, packed_axis=0)
            elif narrow:
                zero_points = zero_points._replace(offset=8)
        reordered = weights.actorder in (True, "group", "dynamic")
        return Packing(
            "fp8" if weights.type == "float" else "int4" if narrow else "int8",
            codes,
            Part(f"{name}_scale"),
            weights.tile,
            None if weights.symmetric else zero_points,
            f"{name}_g_idx" if reordered or f"{name}_g_idx" in tensors else None,
            reordered,
        )

    @property
    def has_static_inputs(self) -> bool:
        inputs = (group.get("input_activations") for group in self.config_groups.values())
        return not any(isinstance(each, dict) and each.get("dynamic") for each in inputs)

    def maxima(self, matrix: Matrix) -> tuple[Maximum, Maximum]:
        """Only scales for FP8 say what the largest magnitude was."""
        group = self._group_of(matrix)
        inputs = Maximum((f"{matrix.module}.input_scale",), FP8_MAX)
        return (
            inputs if group and group.input_activations.get("type") == "float" else Maximum(),
            cache_maximum(matrix) if self.kv_cache_scheme.get("type") == "float" else Maximum(),
        )

    def _group_of(self, matrix: Matrix) -> _Group | None:
        """A group that names the module comes before one that takes every layer of its class."""
        kind = "Embedding" if matrix.role in TABLES else "Linear"
        named = (group for group in self.groups if group.pattern.search(matrix.module))
        general = (group for group in self.groups if kind in group.targets)
        return next(named, None) or next(general, None)
