"""Quantized checkpoints: the schemes that config.json may name, and how each packs its matrices."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from pathlib import Path

from hpu_runner.errors import ModelError
from hpu_runner.models.quantization.compressed_tensors import CompressedTensors
from hpu_runner.models.quantization.fastdeploy import FastDeployFp8
from hpu_runner.models.quantization.floats import Fp8, Mxfp4
from hpu_runner.models.quantization.integers import Awq, Gptq
from hpu_runner.models.quantization.scheme import Scheme

BY_METHOD: dict[str, type[Scheme]] = {
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
    "mix_quant": FastDeployFp8,
    "block_wise_fp8": FastDeployFp8,
}
_QUANTIZED_TENSORS = (".qweight", ".quant_weight", ".weight_packed", "_scale_inv", ".weight_scale")
_SETTINGS_FILES = {
    "quantize_config.json": ': copy quantize_config.json there, with "quant_method": "gptq"',
    "quant_config.json": ': copy quant_config.json there, with "quant_method": "awq"',
    "hf_quant_config.json": "; hf_quant_config.json is ModelOpt's, which is not implemented",
}


def parse_scheme(values: object, where: str) -> Scheme | None:
    """The scheme of a `quantization_config`, or None if that is empty."""
    if not values:
        return None
    if not isinstance(values, dict):
        raise ModelError(f"{where} should be an object, got {reprlib.repr(values)}")
    method = values.get("quant_method") or values.get("quantization")  # the latter is FastDeploy's
    scheme = BY_METHOD.get(str(method).lower())
    if scheme is None:
        problem = f"{reprlib.repr(method)} is not implemented" if method else "is missing"
        raise ModelError(f"{where}: quant_method {problem}; these are read: {', '.join(BY_METHOD)}")
    return scheme.parse(values, f"{where} ({method})")


def refuse_unnamed_scheme(folder: Path, tensors: Iterable[str]) -> None:
    """For a folder whose config.json has no scheme. Some quantizers write a file of their own."""
    name = next((name for name in tensors if name.endswith(_QUANTIZED_TENSORS)), None)
    if name:
        hints = (hint for file, hint in _SETTINGS_FILES.items() if (folder / file).exists())
        raise ModelError(
            f"{folder} is quantized (it has the tensor {name}), "
            f"but config.json has no quantization_config{next(hints, '')}"
        )
