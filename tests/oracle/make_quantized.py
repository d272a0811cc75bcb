"""Write quantized.json, and the folders in quantized/, with each format's own library.

    python -m tests.oracle.make_quantized

Besides transformers it needs compressed-tensors, ml_dtypes, autoawq 0.2.7 and auto-gptq 0.7.1.
Install the last two without their dependencies: only their unpacking in plain torch is run.

A scheme's case has the digest of its library's unpacking of tests/support/checkpoints_quantized.py,
and what transformers generates from those weights. The folders are quantized by
compressed-tensors itself, and their cases come from transformers loading them.
"""

import importlib.util
import json
import shutil
from pathlib import Path

import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.oracle.make_expected import SCRATCH, random_tokens, write
from tests.oracle.make_moe import case, load
from tests.support.checkpoints_quantized import SCHEMES, base_for, digest, write_quantized

MADE_BY_LIBRARY = ("FP8", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM")


def one_file(package, path):
    """A module of a package whose `__init__` needs a GPU or an older transformers."""
    folder = Path(importlib.util.find_spec(package).origin).parent
    spec = importlib.util.spec_from_file_location(package, folder / path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def fp8(parts, _):
    scales = parts.get("weight_scale_inv", parts.get("weight_scale"))
    return Fp8Dequantize(None)._dequantize_one(parts["weight"], scales, torch.float32)


def compressed_tensors(parts, config):
    weights = config["config_groups"]["group_0"]["weights"] | {"actorder": None}
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    if "weight_g_idx" not in parts:
        return compressor.decompress(parts, scheme)["weight"]
    # The library has dropped activation order. It sorted the inputs by group, and back again.
    scales, order = parts["weight_scale"], parts["weight_g_idx"].argsort()
    codes = compressor.decompress(parts | {"weight_scale": torch.ones_like(scales)}, scheme)
    in_order = quantization.dequantize(codes["weight"][:, order], scales, args=scheme.weights)
    return in_order[:, order.argsort()]


def awq(parts, config):
    unpack = one_file("awq", "utils/packing_utils.py").dequantize_gemm
    return unpack(parts["qweight"], parts["qzeros"], parts["scales"], 4, config["group_size"]).T


def gptq(parts, config):
    linear = one_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py").QuantLinear
    if config["checkpoint_format"] == "gptq_v2":  # as GPTQModel converts it to the first version
        parts["qzeros"] = parts["qzeros"] - 0x11111111
    inputs, outputs = len(parts["g_idx"]), parts["scales"].shape[1]
    sizes = config["bits"], config["group_size"], inputs, outputs
    layer = linear(*sizes, bias=False, weight_dtype=torch.float32)
    layer.load_state_dict(parts)
    return layer(torch.eye(inputs)).T


UNPACK = {"fp8": fp8, "ct": compressed_tensors, "awq": awq, "gptq": gptq}


def unpacked(scheme, folder):
    """The weights of a quantized folder, by name, from float32 scales."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    stored = load_file(folder / "model.safetensors")
    stored = {name: x.float() if "scale" in name else x for name, x in stored.items()}
    if scheme == "mxfp4":
        stacks = [name.removesuffix("_blocks") for name in stored if name.endswith("_blocks")]
        parts = {
            name: (stored[f"{name}_blocks"], stored[f"{name}_scales"].byte()) for name in stacks
        }
        return {name: convert_moe_packed_tensors(*parts[name]).float() for name in stacks}
    weights, unpack = {}, UNPACK[scheme.partition("-")[0]]
    for module in {name.rpartition(".")[0] for name in stored if "_proj." in name}:
        parts = {x.rpartition(".")[2]: stored[x] for x in stored if x.startswith(f"{module}.")}
        weights[f"{module}.weight"] = unpack(parts, config)
    return weights


def make_with_library(preset, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 24}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.25}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    weights.group_size = weights.group_size and 16
    weights.block_structure = weights.block_structure and [16, 16]
    if scheme.input_activations and scheme.input_activations.group_size:
        scheme.input_activations.group_size = 16
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            tiles = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), weights)
            layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(1 / 16)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink()


def load_weights_only(folder):
    """hpu-runner keeps activations in floats, so transformers must not round them."""
    settings = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    return model.apply(quantization.disable_quantization)


def quantized():
    for scheme in SCHEMES:
        if scheme.startswith("fastdeploy"):  # whose loader needs a card
            continue
        pair = write_quantized(base_for(scheme, "moe"), scheme, Path(SCRATCH.name, scheme))
        weights, file = unpacked(scheme, pair.quantized), pair.widened / "model.safetensors"
        tensors = {name: x.clone().contiguous() for name, x in (load_file(file) | weights).items()}
        save_file(tensors, file, {"format": "pt"})
        found = {"digest": digest({name: x.numpy() for name, x in tensors.items()})}
        yield scheme, [case(load(pair.widened), random_tokens(13, 13), 4) | found]
    for preset in MADE_BY_LIBRARY:
        folder = Path(__file__).with_name("quantized") / preset
        make_with_library(preset, folder)
        yield preset, [case(load_weights_only(folder), [1, 7, 20, 3, 11, 16], 4)]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        write(quantized)
