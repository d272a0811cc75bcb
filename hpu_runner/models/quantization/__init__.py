"""Quantized checkpoints: the schemes that config.json may name, and how each packs its matrices."""

from __future__ import annotations

import reprlib

from hpu_runner.errors import ModelError
from hpu_runner.models.quantization.compressed_tensors import CompressedTensors
from hpu_runner.models.quantization.floats import FastDeployFp8, Fp8, Mxfp4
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
