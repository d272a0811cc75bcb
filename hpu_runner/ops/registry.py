"""Back ends by name. Each one's package has `create(options) -> Backend`, imported on demand."""

from __future__ import annotations

import importlib
import importlib.util
import os
import warnings

from hpu_runner.ops.contract import Backend, BackendOptions, Dtype
from hpu_runner.paddle_import import keeping_signals

ON_A_CARD = ("hpu", "sim")

# Paddle says this on import, about a compiler cache that nothing here uses.
warnings.filterwarnings("ignore", message="No ccache found")


def resolve_backend(name: str) -> str:
    if name != "auto":
        return name
    if not (
        os.environ.get("CUSTOM_DEVICE_ROOT") or importlib.util.find_spec("paddle_custom_device")
    ):
        return "cpu"
    with keeping_signals():
        import paddle

    has_plugin = "intel_hpu" in (paddle.device.get_all_custom_device_type() or ())
    return "hpu" if has_plugin and paddle.base.core.get_custom_device_count("intel_hpu") else "cpu"


def default_block_size(name: str) -> int:
    return 128 if name in ON_A_CARD else 16


def default_dtype(name: str, stored: str) -> Dtype:
    """float16 weights widen to float32, which loses nothing. A card computes in bfloat16 alone,
    and `cpu` has its fast kernels for 4-bit codes in bfloat16.
    """
    narrow = stored == "bfloat16" or (name == "cpu" and stored in ("int4", "fp4"))
    return "bfloat16" if narrow or name in ON_A_CARD else "float32"


def create_backend(name: str, options: BackendOptions) -> Backend:
    with keeping_signals():
        backend: Backend = importlib.import_module(f"hpu_runner.ops.{name}").create(options)
    return backend
