"""Tiny seeded LoRA adapters, as PEFT saves them. After a change here, remake oracle/lora.json."""

import re

from safetensors import safe_open

from tests.support.checkpoints import Tensors, save_tensors, write_json

EVERY = r".*\.(self_attn|attn|mlp|shared_experts)\.(\w+_proj|c_attn|c_fc)"
ADAPTERS = {
    "plain": {"r": 8, "lora_alpha": 16, "target_modules": EVERY},
    "patterns": {
        "r": 3,
        "lora_alpha": 2.5,
        "use_rslora": True,
        "target_modules": EVERY,
        "rank_pattern": {r"1\.mlp\.\w+": 17, "mlp.down_proj": 1, "proj": 9, "c_attn": 5},
        "alpha_pattern": {"o_proj": 5, r"^(model|transformer)\.\w+\.0\.mlp.*": 1},
    },
    "few": {"r": 4, "lora_alpha": 12, "target_modules": r".*\.0\..*\.(v|qkv|up|c)_proj"},
}


def module_shapes(model):
    """Each matrix's outputs and inputs, by the name of its module."""
    shapes = {}
    for path in sorted(model.glob("*.safetensors")):
        with safe_open(path, "numpy") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    return {
        name.removesuffix(".weight"): shape[::-1] if ".c_" in name else shape  # GPT-2's Conv1D
        for name, shape in shapes.items()
        if len(shape) == 2
    }


def write_adapter(name, model, folder, *, dtype="float32", edit=None, **changes):
    """The adapter that `ADAPTERS` calls `name`, for the checkpoint in the folder `model`."""
    config, tensors = {"peft_type": "LORA", **ADAPTERS[name]}, Tensors(seed=name)
    for module, (outputs, inputs) in module_shapes(model).items():
        if re.fullmatch(config["target_modules"], module):
            patterns = config.get("rank_pattern", {}).items()
            ranks = [rank for key, rank in patterns if re.fullmatch(rf"(.*\.)?{key}", module)]
            rank = [*ranks, config["r"]][0]
            tensors.linear(f"base_model.model.{module}.lora_A", rank, inputs)
            tensors.linear(f"base_model.model.{module}.lora_B", outputs, rank, gain=0.25)
    if edit:
        edit(tensors)
    write_json(folder / "adapter_config.json", config | changes)
    save_tensors(tensors, folder / "adapter_model.safetensors", dtype)
    return folder


def write_adapters(model, folder):
    """All of them, each in another width, as `lora_modules` takes them."""
    widths = zip(ADAPTERS, ("float32", "bfloat16", "float16"), strict=True)
    return {name: write_adapter(name, model, folder / name, dtype=dtype) for name, dtype in widths}
