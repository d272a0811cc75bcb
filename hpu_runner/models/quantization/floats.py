"""Schemes whose codes are small floats: FP8 as transformers and FastDeploy store it, and MXFP4."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Literal

from pydantic import model_validator

from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import Size
from hpu_runner.models.quantization.scheme import WHOLE, Matrix, Maximum, Packing, Part, Scheme

FP8 = ("F8_E4M3",)
FP8_MAX = 448.0
ACTIVATION_SCALES = r".*[._](input|activation|output|q|k|v|kv|prob)_(scale|scale_ub|zero_point)"
_GAUDI2_MAX = 240.0


def cache_maximum(matrix: Matrix) -> Maximum:
    """The scale of queries, keys or values, under the names that vLLM reads."""
    if matrix.role not in ("q_proj", "k_proj", "v_proj"):
        return Maximum()
    own, attention = f"{matrix.role[0]}_scale", matrix.parent
    names = (f"{attention}.{own}", f"{matrix.module}.{own}", f"{matrix.module}.output_scale")
    return Maximum(names if own == "q_scale" else (*names, f"{attention}.kv_scale"), FP8_MAX)


def _has_one_value(stored: Stored | None, matrix: Matrix) -> bool:
    return stored is None or math.prod(stored.shape[matrix.expert is not None :]) == 1


class Fp8(Scheme):
    """A scale for each tile, or without `weight_block_size`, for each output or for the tensor."""

    harmless_tensors = ACTIVATION_SCALES

    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[Size, Size] | None = None

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing:
        usual, other = f"{matrix.name}_scale", f"{matrix.name}_scale_inv"  # both multiply
        if self.weight_block_size:
            usual, other = other, usual
        scales = other if other in tensors else usual
        by_tensor = _has_one_value(tensors.get(scales), matrix)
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


class FastDeployFp8(Scheme):
    """What the Gaudi plugin's Model_convert.py writes. Its codes reach 240."""

    harmless_tensors = r".*\.activation_scale"

    dense_quant_type: Literal["tensor_wise_fp8"] | None = None
    moe_quant_type: Literal["tensor_wise_fp8"] | None = None

    @model_validator(mode="after")
    def _check_types(self) -> FastDeployFp8:
        if not (self.dense_quant_type or self.moe_quant_type):
            raise ValueError("dense_quant_type or moe_quant_type should be 'tensor_wise_fp8'")
        return self

    def renamed(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        codes = {
            name.removesuffix("quant_weight") + "weight": stored._replace(dtype=FP8[0])
            for name, stored in tensors.items()
            if name.endswith(".quant_weight") and stored.dtype in ("I8", *FP8)
        }
        old = {name.removesuffix("weight") + "quant_weight" for name in codes}
        return {name: stored for name, stored in tensors.items() if name not in old} | codes

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing:
        scales = f"{matrix.name}_scale"
        # An expert's scales run along the last stored axis, whichever that is.
        tile = (1, WHOLE) if matrix.transposed else (WHOLE, 1)
        if _has_one_value(tensors.get(scales), matrix):
            tile = (WHOLE, WHOLE)
        return Packing("fp8", Part(matrix.name, FP8, matrix.transposed), Part(scales), tile)

    def maxima(self, matrix: Matrix) -> tuple[Maximum, Maximum]:
        module = matrix.module
        if matrix.role in ("q_proj", "k_proj", "v_proj"):
            module = f"{matrix.parent}.qkv_proj"
        elif matrix.role in ("gate_proj", "up_proj"):  # a layer's experts share this one
            module = re.sub(r"\.experts\.\d+$", ".experts", matrix.parent) + ".up_gate_proj"
        after = {"q_proj": "q", "k_proj": "cachek", "v_proj": "cachev"}.get(matrix.role)
        return (
            Maximum((f"{module}.activation_scale",), 1 if "self_attn" in module else _GAUDI2_MAX),
            Maximum((f"{matrix.parent}.{after}_matmul.activation_scale",) if after else ()),
        )


class Mxfp4(Scheme):
    """gpt-oss's experts: 4-bit floats, of which each 32 share a power of two."""

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing | None:
        if matrix.expert is None:
            return None
        codes = Part(f"{matrix.name}_blocks", ("U8",), bits=4, words_in_block=16)
        return Packing("fp4", codes, Part(f"{matrix.name}_scales", ("U8",)), (1, 32))
