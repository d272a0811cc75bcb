"""Schemes whose codes are small floats: FP8 as transformers and vLLM read it, and MXFP4."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import Size
from hpu_runner.models.quantization.scheme import WHOLE, Matrix, Maximum, Packing, Part, Scheme

FP8 = ("F8_E4M3",)
FP8_MAX = 448.0
ACTIVATION_SCALES = r".*[._](input|activation|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)"


def cache_maximum(matrix: Matrix) -> Maximum:
    """The scale of queries, keys or values, under the names that vLLM reads."""
    if matrix.role not in ("q_proj", "k_proj", "v_proj"):
        return Maximum()
    own, attention = f"{matrix.role[0]}_scale", matrix.parent
    names = (f"{attention}.{own}", f"{matrix.module}.{own}", f"{matrix.module}.output_scale")
    return Maximum(names if own == "q_scale" else (*names, f"{attention}.kv_scale"), FP8_MAX)


def has_one_value(stored: Stored | None, matrix: Matrix) -> bool:
    return stored is None or math.prod(stored.shape[matrix.expert is not None :]) == 1


class Fp8(Scheme):
    """A scale for each tile, or without `weight_block_size`, for each output or for the tensor."""

    harmless_tensors = ACTIVATION_SCALES

    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None
    activation_scheme: object = "dynamic"

    @property
    def has_static_inputs(self) -> bool:
        return self.activation_scheme == "static"

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing:
        usual, other = f"{matrix.name}_scale", f"{matrix.name}_scale_inv"  # both multiply
        if self.weight_block_size:
            usual, other = other, usual
        scales = other if other in tensors else usual
        by_tensor = has_one_value(tensors.get(scales), matrix)
        return Packing(
            "fp8",
            Part(matrix.name, FP8, matrix.transposed),
            Part(scales, transposed=matrix.transposed),
            self.weight_block_size or (WHOLE if by_tensor else 1, WHOLE),
        )

    def maxima(self, matrix: Matrix) -> tuple[Maximum, Maximum]:
        module = matrix.module
        names = f"{module}.input_scale", f"{module}.activation_scale", f"{module}_activation_scale"
        return Maximum(names, FP8_MAX), cache_maximum(matrix)


class Mxfp4(Scheme):
    """gpt-oss's experts: 4-bit floats, of which each 32 share a power of two."""

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing | None:
        if matrix.expert is None:
            return None
        codes = Part(f"{matrix.name}_blocks", ("U8",), bits=4, words_in_block=16)
        return Packing("fp4", codes, Part(f"{matrix.name}_scales", ("U8",)), (1, 32))
