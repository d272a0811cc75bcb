"""The Gaudi back end: the op contract on PaddleCustomDevice's `intel_hpu` plugin."""

from __future__ import annotations

import importlib
import importlib.util

from hpu_runner.errors import ConfigError
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.hpu.options import check_options

_DEVICE_TYPE = "intel_hpu"
_PACKAGE = "paddle_custom_device"
_VENDOR = f"{_PACKAGE}.{_DEVICE_TYPE}"
_NO_PLUGIN = (
    "the hpu back end needs PaddleCustomDevice's intel_hpu plugin, which is not on PyPI: build it "
    "from https://github.com/PaddlePaddle/PaddleCustomDevice (backends/intel_hpu), as "
    "docs/gaudi.md describes. Without a Gaudi, use --backend sim or --backend cpu"
)
_FUSED_OPS = (
    "fused_qkv_rope_bf16",
    "index_copy_",
    "fused_sdpa_proj_t",
    "fused_block_attention",
    "fused_mlp_bf16",
    "fused_gate_moe",
    "mixture_of_experts",
    "fused_qkv_rope",
    "fused_sdpa_proj",
    "fused_mlp",
    "fused_gate_moe_fp8",
    "mixture_of_experts_fp8",
    "fused_quant",
)


def create(options: BackendOptions) -> Backend:
    if not (importlib.util.find_spec(_PACKAGE) and importlib.util.find_spec(_VENDOR)):
        raise ConfigError(_NO_PLUGIN)
    check_options(options)
    import paddle

    from hpu_runner.ops.hpu.backend import HpuBackend

    if _DEVICE_TYPE not in (paddle.device.get_all_custom_device_type() or ()):
        raise ConfigError(
            "the intel_hpu plugin is installed, but Paddle found no Gaudi: check the driver with "
            "hl-smi, and that CUSTOM_DEVICE_ROOT is unset or names the plugin's folder"
        )
    cards = paddle.base.core.get_custom_device_count(_DEVICE_TYPE)
    if options.device_id >= cards:
        # The plugin takes a module id, but Paddle refuses any id beyond its count of cards.
        raise ConfigError(
            f"card {options.device_id} is needed, but Paddle sees {cards}. device_id is a module "
            "id, as hl-smi lists it: in a container, make every module up to that one visible"
        )
    vendor = importlib.import_module(_VENDOR)
    if missing := [name for name in _FUSED_OPS if not hasattr(vendor, name)]:
        raise ConfigError(
            f"the intel_hpu plugin lacks {', '.join(missing)}: build one of January 2026 or later"
        )
    paddle.set_device(f"{_DEVICE_TYPE}:{options.device_id}")  # a process holds one card
    return HpuBackend(options, paddle.CustomPlace(_DEVICE_TYPE, options.device_id), vendor)
