"""The choice of the instruction set that the kernels use on this machine."""

from __future__ import annotations

import os

from hpu_runner.errors import ConfigError
from hpu_runner.ops.cpu import _native

PATH_VARIABLE = "HPU_RUNNER_CPU_ISA"


def choose_path() -> str:
    supported = _native.supported_paths()
    path = os.environ.get(PATH_VARIABLE) or supported[0]
    if path not in supported:
        raise ConfigError(f"{PATH_VARIABLE} is {path!r}, but this CPU runs {', '.join(supported)}")
    return path
