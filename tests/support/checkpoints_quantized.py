"""Tiny quantized checkpoints, each beside a twin that holds its widened weights in float32.

tests/oracle/make_quantized.py unpacks them with each format's own library. After a change here,
remake tests/oracle/quantized.json.
"""

import hashlib
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.byte_tokenizer import write_tokenizer
from tests.support.checkpoints import MODELS, Tensors, llama, qwen3_moe, write_json
from tests.support.checkpoints_dense import DENSE, fuse
from tests.support.checkpoints_moe import MOE, gpt_oss

BF16, FP8, FP4 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
GROUP, BLOCK = 32, (16, 32)
# What a calibration is said to have seen: at each projection's input, and in attention.
INPUT_MAX = {"q": 14.0, "k": 14.0, "v": 14.0, "o": 7.0, "gate": 15.0, "up": 15.0, "down": 30.0}
OUTPUT_MAX = {"q": 28.0, "k": 21.0, "v": 10.5}
PROJECTIONS = r".*(_proj|_proj_with_mqa|\.w[123]|\.c_attn|\.c_fc)\.weight"

# Two ranks cut a group or a block of every output projection and MLP in half.
_SIZES = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 160}
_EXPERTS = {"moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2}
BASES = MODELS | DENSE | MOE
BASES |= {
    "dense": partial(llama, **_SIZES),
    "moe": partial(qwen3_moe, **_SIZES, **_EXPERTS),
    "gpt_oss": partial(gpt_oss, hidden=96, width=96),
}


class Rounded(NamedTuple):
    codes: np.ndarray  # [out, in]
    scales: np.ndarray  # one for each tile
    zeros: np.ndarray  # one for each tile
    groups: np.ndarray  # [in]
    widened: np.ndarray  # [out, in] float32


def rounded(weight, tile, top, dtype, *, scale_dtype=np.float32, offsets=False, shuffled=False):
    """Codes up to `top`, around zero. A 0 in `tile` takes the whole axis."""
    height, width = (each or size for each, size in zip(tile, weight.shape, strict=True))
    rows, groups = np.arange(weight.shape[0]) // height, np.arange(weight.shape[1]) // width
    grid = rows[-1] + 1, groups[-1] + 1
    stream = hashlib.shake_128(weight.tobytes()).digest(grid[0] * grid[1] + len(groups))
    noise = np.frombuffer(stream, np.uint8)
    if shuffled:
        groups = groups[np.argsort(noise[-len(groups) :], kind="stable")]
    noise, tiles = noise[: -len(groups)].reshape(grid), np.ix_(rows, groups)
    # Scales differ by up to a factor of two, so that a neighbour's would show.
    scales = (np.abs(weight).max() / top * (1 + noise / 256)).astype(scale_dtype)
    factors = scales.astype(np.float32)[tiles]
    zeros = (noise % 5).astype(np.int8) - 2 if offsets else np.zeros(grid, np.int8)
    codes = weight / factors
    if dtype == np.int8:
        codes = np.clip(np.round(codes) + zeros[tiles], -top - 1, top)
    codes = codes.astype(dtype)
    widened = (codes.astype(np.float32) - zeros[tiles]) * factors
    return Rounded(codes, scales, zeros, groups.astype(np.int32), widened)


def words(values, bits, order=None):
    """[n, m] signed values -> [n, words] int32, each value above its lowest, the first lowest."""
    count = 32 // bits
    values = (values.astype(np.int64) + 2 ** (bits - 1)).astype(np.uint32)
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % count))).reshape(len(values), -1, count)
    shifted = values[..., order or slice(None)] << np.arange(0, 32, bits, dtype=np.uint32)
    return shifted.sum(axis=-1, dtype=np.uint32).view(np.int32)


def static_scales(module):
    role = module.rpartition(".")[2].removesuffix("_proj")
    scales = {f"{module}.input_scale": INPUT_MAX.get(role, 30.0)}
    if role in ("k", "v"):
        scales[f"{module.rpartition('.')[0]}.{role}_scale"] = OUTPUT_MAX[role]
    return {name: np.array(value / 448, np.float32) for name, value in scales.items()}


# A scheme is a `quantization_config`, and a function of a module's name and its [out, in] weights
# that gives the tensors to store and the widened weights.


def fp8(tile, method="fp8", *, static=False):
    def pack(module, weight):
        made = rounded(weight, tile, 448, FP8)
        name = f"{module}.weight_scale_inv" if all(tile) else f"{module}.weight_scale"
        scales = made.scales if any(tile) else made.scales.reshape(())
        stored = {f"{module}.weight": made.codes, name: scales}
        return stored | (static_scales(module) if static else {}), made.widened

    config = {"quant_method": method, "activation_scheme": "static" if static else "dynamic"}
    return config | ({"weight_block_size": tile} if all(tile) else {}), pack


def compressed(layout, bits, tile, *, symmetric=True, actorder=None, static=False):
    floats = layout == "float-quantized"
    strategy = {(0, 0): "tensor", (1, 0): "channel"}.get(tile, "block" if tile[0] > 1 else "group")

    def pack(module, weight):
        top, dtype = (448, FP8) if floats else (2 ** (bits - 1) - 1, np.int8)
        settings = {"scale_dtype": BF16, "offsets": not symmetric, "shuffled": actorder == "group"}
        made = rounded(weight, tile, top, dtype, **settings)
        scales, zeros = (x if any(tile) else x.reshape(1) for x in (made.scales, made.zeros))
        stored = {"weight": made.codes}
        if layout == "pack-quantized":
            stored = {"weight_packed": words(made.codes, bits)}
            stored["weight_shape"] = np.array(weight.shape, np.int64)
            zeros = words(zeros.T, bits).T if any(tile) else zeros
        stored["weight_scale"] = scales
        if not symmetric:
            stored["weight_zero_point"] = zeros
        if actorder == "group":
            stored["weight_g_idx"] = made.groups
        stored = {f"{module}.{name}": values for name, values in stored.items()}
        return stored | (static_scales(module) if static else {}), made.widened

    kind = {"type": "float" if floats else "int", "num_bits": bits, "symmetric": symmetric}
    weights = kind | {"strategy": strategy, "actorder": actorder}
    weights["group_size"] = tile[1] if strategy == "group" else None
    weights["block_structure"] = tile if strategy == "block" else None
    calibrated = kind | {"strategy": "tensor", "dynamic": False} if static else None
    group = {"targets": ["Linear"], "weights": weights, "input_activations": calibrated}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "kv_cache_scheme": calibrated,
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }, pack


def awq(group=GROUP):
    def pack(module, weight):
        made = rounded(weight, (1, group), 7, np.int8, scale_dtype=np.float16, offsets=True)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            f"{module}.qweight": words(made.codes.T, 4, order),
            f"{module}.qzeros": words(made.zeros.T, 4, order),
            f"{module}.scales": made.scales.T,
        }, made.widened

    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return config | {"version": "gemm", "modules_to_not_convert": None}, pack


def gptq(bits=4, group=GROUP, *, desc_act=False, version="gptq"):
    def pack(module, weight):
        settings = {"scale_dtype": np.float16, "offsets": True, "shuffled": desc_act}
        made = rounded(weight, (1, max(group, 0)), 2 ** (bits - 1) - 1, np.int8, **settings)
        ones = (2**32 - 1) // (2**bits - 1) * (version == "gptq")  # a 1 in each place of a word
        return {
            f"{module}.qweight": words(made.codes, bits).T,
            f"{module}.qzeros": words(made.zeros.T, bits) - np.int32(ones),
            f"{module}.scales": made.scales.T,
            f"{module}.g_idx": made.groups,
        }, made.widened

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act}
    return config | {"sym": False, "checkpoint_format": version}, pack


def mxfp4():
    def pack(name, stack):
        """`stack` is [experts, in, out]."""
        blocks = stack.transpose(0, 2, 1).reshape(len(stack), stack.shape[2], -1, 32)
        powers = np.frexp(np.abs(blocks).max(axis=-1) / 6)[1] + (blocks[..., 0] > 0)
        factors = np.exp2(powers[..., None]).astype(np.float32)
        codes = (blocks / factors).astype(FP4)
        nibbles = codes.view(np.uint8)
        widened = (codes.astype(np.float32) * factors).reshape(*blocks.shape[:2], -1)
        return {
            f"{name}_blocks": nibbles[..., ::2] | nibbles[..., 1::2] << 4,
            f"{name}_scales": (powers + 127).astype(np.uint8),
        }, widened.transpose(0, 2, 1)

    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, pack


def fastdeploy(block=None):
    """For ERNIE 4.5, whose matrices Paddle stores fused, and as [in, out]."""

    def pack(module, weight):
        routed, (parent, _, kind) = ".experts." in module, module.rpartition(".")
        made = rounded(weight, block or (int(routed), 0), 240, FP8, scale_dtype=BF16)
        stored = {f"{module}.quant_weight": made.codes.T.view(np.int8)}
        if block:
            return stored | {f"{module}.weight_scale": made.scales.T}, made.widened
        role = {"qkv_proj": "q", "up_gate_proj": "up"}.get(kind, kind.removesuffix("_proj"))
        owner = re.sub(r"\.\d+(?=\.up_gate_proj)", "", module) if routed else module
        seen = {owner: INPUT_MAX[role] / (1 if "self_attn" in module else 240)}
        if kind == "qkv_proj":
            after = zip(("q", "cachek", "cachev", "s"), (*OUTPUT_MAX.values(), 1), strict=True)
            seen |= {f"{parent}.{name}_matmul": value for name, value in after}
        stored |= {f"{name}.activation_scale": np.array([x], BF16) for name, x in seen.items()}
        stored[f"{module}.weight_scale"] = made.scales.ravel()
        return stored, made.widened

    if block:
        return {"quantization": "block_wise_fp8", "weight_block_size": block}, pack
    config = dict.fromkeys(("dense_quant_type", "moe_quant_type"), "tensor_wise_fp8")
    return config | {"quantization": "mix_quant", "kv_cache_quant_type": "float8_e4m3"}, pack


SCHEMES = {
    "fp8-tensor": fp8((0, 0), static=True),
    "fp8-channel": fp8((1, 0), "fbgemm_fp8"),
    "fp8-block": fp8(BLOCK),
    "ct-fp8-tensor": compressed("float-quantized", 8, (0, 0), static=True),
    "ct-fp8-channel": compressed("float-quantized", 8, (1, 0)),
    "ct-fp8-block": compressed("float-quantized", 8, BLOCK),
    "ct-int8": compressed("int-quantized", 8, (1, 0)),
    "ct-int8-packed": compressed("pack-quantized", 8, (1, GROUP), symmetric=False),
    "ct-int4": compressed("pack-quantized", 4, (1, GROUP)),
    "ct-int4-zeros": compressed("pack-quantized", 4, (1, GROUP), symmetric=False),
    "ct-int4-actorder": compressed("pack-quantized", 4, (1, GROUP), actorder="group"),
    "awq": awq(),
    "gptq": gptq(),
    "gptq-actorder": gptq(desc_act=True),
    "gptq-v2": gptq(group=-1, version="gptq_v2"),
    "gptq-int8": gptq(8),
    "mxfp4": mxfp4(),  # for gpt_oss
    "fastdeploy": fastdeploy(),  # for ernie4_5 and ernie4_5_moe
    "fastdeploy-block": fastdeploy(BLOCK),
}


def base_for(scheme, otherwise):
    """The base that a scheme is made for, if it is made for one."""
    own = {"mxfp4": "gpt_oss", "fastdeploy": "ernie4_5_moe"}
    return own.get(scheme.partition("-")[0], otherwise)


class Pair(NamedTuple):
    quantized: Path
    widened: Path


def write_quantized(base, scheme, folder, *, modules=PROJECTIONS, edit=None, **sizes):
    """Write `BASES[base]` in `scheme`, which is a name in `SCHEMES` or a value like those.

    The matrices whose names match `modules` are quantized. `edit(tensors, quantization_config)`
    may change what is stored, and `sizes` are keys of config.json.
    """
    settings, pack = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    settings, floats, stored = dict(settings), Tensors(seed=base), {}
    config, paddle = BASES[base](floats, **sizes), "quantization" in settings
    if paddle:
        fuse(floats, ("q_proj", "k_proj", "v_proj"), "qkv_proj")
        fuse(floats, ("gate_proj", "up_proj"), "up_gate_proj")
        floats = {key.replace("model.", "ernie."): values for key, values in floats.items()}
    for name, values in floats.items():
        packed = {name: values}
        if settings.get("quant_method") == "mxfp4":
            packed, values = pack(name, values) if values.ndim == 3 else (packed, values)
        elif re.fullmatch(modules, name):
            turn = np.transpose if ".c_" in name else np.asarray  # GPT-2's are [in, out]
            packed, values = pack(name.removesuffix(".weight"), turn(values))
            values = turn(values)
        if paddle and re.search(r"(_proj|\.gate)\.weight", name):
            values = values.T
            packed = {name: values} if name in packed else packed
        floats[name] = values
        stored |= packed
    if edit:
        edit(stored, settings)
    pair = Pair(Path(folder, "quantized"), Path(folder, "widened"))
    marks = {"quantization_config": settings} | ({"is_quantized": True} if paddle else {})
    _write(pair.quantized, config | marks, stored)
    _write(pair.widened, config, floats)
    return pair


def _write(folder, config, tensors):
    write_json(folder / "config.json", config)
    tensors = {name: np.array(values, order="C") for name, values in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder, config["model_type"])


def digest(tensors):
    """Of float32 tensors by name. Zeros count as equal, whatever their sign."""
    data = b"".join((tensors[name] + np.float32(0)).tobytes() for name in sorted(tensors))
    return hashlib.sha256(data).hexdigest()[:16]
