"""FastDeploy's FP8: by tensor, as the Gaudi plugin's Model_convert.py writes it, or in blocks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Literal

from pydantic import model_validator

from hpu_runner.errors import ModelError
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import Size
from hpu_runner.models.quantization.floats import FP8, has_one_value
from hpu_runner.models.quantization.scheme import WHOLE, Matrix, Maximum, Packing, Part, Scheme

_GAUDI2_MAX = 240.0
_GAUDI_CACHE = "float8_e4m3"  # which only the converter for Gaudi writes
_Type = Literal["tensor_wise_fp8", "block_wise_fp8"]


class FastDeployFp8(Scheme):
    """Routed experts and the other layers each have a type. Codes are stored as int8."""

    harmless_tensors = r".*\.activation_scale"

    quantization: Literal["mix_quant", "block_wise_fp8"]
    dense_quant_type: _Type | None = None
    moe_quant_type: _Type | None = None
    kv_cache_quant_type: str | None = None
    weight_block_size: tuple[Size, Size] = (128, 128)

    @model_validator(mode="after")
    def _check_origin(self) -> FastDeployFp8:
        by_tensor = "tensor_wise_fp8" in (self.dense_quant_type, self.moe_quant_type)
        if by_tensor and self.kv_cache_quant_type != _GAUDI_CACHE:
            raise ValueError(
                "tensor_wise_fp8 is read only as it is converted for Gaudi, with "
                f"kv_cache_quant_type {_GAUDI_CACHE!r}: on GPUs it has a Hadamard rotation, "
                "which is not implemented"
            )
        return self

    def renamed(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        renamed = dict(tensors)
        for name, stored in tensors.items():
            if name.endswith(".quant_weight"):
                codes = stored._replace(dtype=FP8[0]) if stored.dtype == "I8" else stored
                renamed[name.removesuffix("quant_weight") + "weight"] = codes
                del renamed[name]
        return renamed

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing | None:
        kind = self.moe_quant_type if ".experts." in matrix.name else self.dense_quant_type
        scales = Part(f"{matrix.name}_scale", transposed=matrix.transposed)
        if "block_wise_fp8" in (kind, self.quantization):
            tile = self.weight_block_size
        elif kind is None:
            return None
        elif has_one_value(tensors.get(scales.name), matrix):
            tile = WHOLE, WHOLE
        elif matrix.transposed:
            tile = 1, WHOLE
        else:  # the converter took its inputs for outputs
            raise ModelError(f"{scales.name}: mix_quant needs matrices in Paddle's layout")
        return Packing("fp8", Part(matrix.name, FP8, matrix.transposed), scales, tile)

    def maxima(self, matrix: Matrix) -> tuple[Maximum, Maximum]:
        """Attention stores the magnitudes themselves, and the rest their share of 240."""
        if self.kv_cache_quant_type != _GAUDI_CACHE:
            return Maximum(), Maximum()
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
