"""What serving cost the device after warmup: recipes, fallbacks and waits."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpu_runner.verify.report import Check, judged

NAMES = _RECIPES, _FALLBACKS, _SYNCS = ("recipes", "CPU fallbacks", "host syncs")
_CACHE_FLAG = "FLAGS_intel_hpu_recipe_cache_config"


def not_checked(reason: str) -> list[Check]:
    return [Check(name, "not checked", reason) for name in NAMES]


def from_counters(stats: dict[str, Any], *, sync_mode: bool, more_waits: int = 0) -> list[Check]:
    """`stats` are an engine's, on a device that counts."""
    steps, device = stats["steps"], stats["device"]
    fallbacks, syncs = device["cpu_fallbacks"], device["host_syncs"]
    waits = judged(
        _SYNCS, syncs <= steps + more_waits, f"{syncs} in {steps} steps", syncs=syncs, steps=steps
    )
    return [
        _recipes(device["recipes_in_warmup"], device["recipes_after_warmup"], steps),
        judged(_FALLBACKS, not fallbacks, f"{fallbacks} in {steps} steps", fallbacks=fallbacks),
        Check(_SYNCS, "not checked", "the profiler's sync mode is on") if sync_mode else waits,
    ]


def from_recipe_files(in_warmup: int, in_all: int, steps: int) -> list[Check]:
    """On a Gaudi, where the run got through with fallbacks turned into errors."""
    unseen = Check(_RECIPES, "not checked", f"the plugin wrote none to disk; is {_CACHE_FLAG} set?")
    return [
        _recipes(in_warmup, in_all - in_warmup, steps) if in_warmup else unseen,
        judged(_FALLBACKS, True, f"0 in {steps} steps, with each made an error", fallbacks=0),
        Check(_SYNCS, "not checked", "the plugin does not count them; --backend sim does"),
    ]


def _recipes(in_warmup: int, after: int, steps: int) -> Check:
    detail = f"{after} in {steps} steps, after {in_warmup} in warmup"
    return judged(_RECIPES, not after, detail, in_warmup=in_warmup, after_warmup=after)


@contextmanager
def recipe_folder() -> Iterator[Path]:
    """An empty folder, in which the Gaudi plugin will keep a file for each recipe it compiles.

    It has no counter that Python can read. It reads its flags as Paddle is imported, so the folder
    stays empty if that has happened, or if the user has a recipe cache of their own.
    """
    with tempfile.TemporaryDirectory(prefix="hpu-runner-recipes-") as folder:
        ours = "paddle" not in sys.modules and _CACHE_FLAG not in os.environ
        if ours:
            os.environ[_CACHE_FLAG] = f"{folder},false,0"
        try:
            yield Path(folder)
        finally:
            if ours:
                del os.environ[_CACHE_FLAG]


@contextmanager
def fallbacks_as_errors() -> Iterator[None]:
    import paddle

    flag = "FLAGS_enable_api_kernel_fallback"
    before = paddle.get_flags(flag)
    paddle.set_flags({flag: False})
    try:
        yield
    finally:
        paddle.set_flags(dict(before))
