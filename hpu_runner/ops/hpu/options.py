"""The options that a Gaudi refuses. This is checked before Paddle is imported."""

from __future__ import annotations

from hpu_runner.errors import ConfigError
from hpu_runner.ops.contract import BackendOptions


def check_options(options: BackendOptions) -> None:
    if options.dtype != "bfloat16":
        raise ConfigError(
            f"a Gaudi cannot run {options.dtype}: the vendor's fused attention and MLP ops take "
            "bfloat16 alone. Use --dtype bfloat16, or --backend cpu"
        )
    options.require_served("hpu", weights=["fp8"], caches=["fp8"])
