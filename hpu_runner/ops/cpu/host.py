"""The choice of the instruction set that the kernels use on this machine."""

from __future__ import annotations

from hpu_runner import environment
from hpu_runner.errors import ConfigError
from hpu_runner.ops.cpu import _native


def choose_path() -> str:
    supported = _native.supported_paths()
    path = environment.CPU_ISA.read() or supported[0]
    if path not in _native.supported_paths(emulated=True):
        raise ConfigError(
            f"{environment.CPU_ISA.name} is {path!r}, but this CPU runs {', '.join(supported)}"
        )
    return path


def start_machine(path: str, threads: int) -> _native.Machine:
    try:
        return _native.Machine(path, threads)
    except RuntimeError as error:
        raise ConfigError(
            f"the system does not let this process run {threads} threads on the {path} path: "
            f"{error}"
        ) from None
