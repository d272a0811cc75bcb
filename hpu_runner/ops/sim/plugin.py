"""Build the CustomDevice plugin and put it where Paddle will find it. Never imports Paddle."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path

from hpu_runner import environment
from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.ops.sim.figures import CARD_MEMORY, load_figures

DEVICE_TYPE = "sim_hpu"
CARDS = 8
_SOURCE = Path(__file__).with_name("plugin.cc")
_ENTRY = struct.Struct("3q")
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden")


class Tally(ctypes.Structure):
    """A card's counters and state, laid out as in plugin.cc."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("launches", "host_syncs", "h2d_copies", "d2h_copies", "cpu_fallbacks"),
            *("waited", "upload_in_flight", "dry", "serial", "memory_total", "workspace"),
        )
    )


class Logged(IntEnum):
    """What an entry of the plugin's log is. Its other two numbers are a stream and a value."""

    REPLAY, UPLOAD, DOWNLOAD, COPY_ON_CARD, RECORD, FOLLOW, WAIT, WAIT_FOR_ALL = range(8)


class Call(ctypes.Structure):
    """The arguments of one kernel call, laid out as in plugin.cc."""

    _fields_ = (
        ("words", ctypes.c_uint64 * 20),
        ("reals", ctypes.c_double * 4),
        ("done", ctypes.c_int64),
        ("replay", ctypes.c_int64),
    )


OnLoad = ctypes.CFUNCTYPE(None)
OnFallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
OnKernel = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)


class Shared(ctypes.Structure):
    """The state and callbacks that Python shares with plugin.cc."""

    _fields_ = (
        ("tally", ctypes.POINTER(Tally)),
        ("memory_used", ctypes.c_uint64),
        ("modules", ctypes.c_uint64),
        ("log", ctypes.c_void_p),
        ("logged", ctypes.c_uint64),
        ("arguments", ctypes.c_char_p * 128),
        ("on_load", OnLoad),
        ("on_fallback", OnFallback),
        ("on_kernel", OnKernel),
        ("on_collective", OnKernel),
        ("error_type", ctypes.py_object),
        ("error", ctypes.py_object),
        ("message", ctypes.c_char_p),
        ("device_error", ctypes.py_object),
    )


class Plugin:
    """The loaded library. `shared` keeps alive the Python objects that it points to."""

    def __init__(self, path: Path) -> None:
        # Globally, so that it stands in front of two of Paddle's functions (see plugin.cc).
        self.library = library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
        self.kernel_address = library.sim_kernel
        self.kernel_address.argtypes = [ctypes.c_size_t]
        self.kernel_address.restype = ctypes.c_void_p
        self.shared = Shared.in_dll(library, "sim_shared")
        self.shared.device_error = DeviceError
        self.shared.modules = sum(1 << module for module in modules())
        stream = ctypes.PYFUNCTYPE(ctypes.c_int64)(("sim_current_stream", library))
        self.current_stream: Callable[[], int] = stream
        self.register_kernels: Callable[[], None] = lambda: None  # called as Paddle loads it

    def take_log(self) -> Iterator[tuple[int, int, int]]:
        entries = ctypes.string_at(self.shared.log, self.shared.logged * _ENTRY.size)
        self.shared.logged = 0
        return _ENTRY.iter_unpack(entries)

    def fail(self, error: BaseException) -> None:
        """Have the plugin raise `error` again, on the far side of Paddle."""
        self.shared.error_type, self.shared.error = type(error), error
        self.shared.message = (str(error) or repr(error)).encode(errors="replace")


@functools.cache
def load() -> Plugin:
    """Load the plugin, and set up the environment so that `import paddle` finds it."""
    if "paddle" in sys.modules:
        raise ConfigError(
            "Paddle was imported before the simulated card was in place; "
            "call hpu_runner.ops.install_simulator() first"
        )
    # A bad setting is refused here, and not inside Paddle's import.
    memory_size(dry=False)
    load_figures()
    path = _built()
    plugin = Plugin(path)
    inherited = os.environ.get("CUSTOM_DEVICE_ROOT")

    def on_load() -> None:
        # A child process gets no card unless it asks for one.
        del os.environ["CUSTOM_DEVICE_ROOT"]
        if inherited not in (None, str(path.parent)):  # as a parent leaves it, until it has Paddle
            os.environ["CUSTOM_DEVICE_ROOT"] = inherited
        plugin.register_kernels()

    plugin.shared.on_load = OnLoad(on_load)
    os.environ["CUSTOM_DEVICE_ROOT"] = str(path.parent)
    os.environ.setdefault("GLOG_minloglevel", "1")
    return plugin


def modules() -> list[int]:
    """The module ids of the cards that this process can see."""
    setting = environment.SIM_MODULES.read()
    if not setting:
        return [*range(CARDS)]
    if not set(setting.split(",")) <= {str(module) for module in range(CARDS)}:
        name = environment.SIM_MODULES.name
        raise ConfigError(f"{name} must list ids from 0 to 7, as 2,3, not {setting!r}")
    return sorted({int(module) for module in setting.split(",")})


def memory_size(*, dry: bool) -> int:
    """The variable's, or a Gaudi 2's. A card that computes gets at most a quarter of ours."""
    if megabytes := environment.SIM_MEMORY_MB.read():
        return megabytes << 20
    ours = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return CARD_MEMORY if dry else min(CARD_MEMORY, ours // 4)


def _built() -> Path:
    """The library, alone in its folder as Paddle wants it, compiled if this is its first use."""
    paddle = importlib.util.find_spec("paddle")
    if paddle is None or paddle.origin is None:
        raise ConfigError("the simulated card needs Paddle: pip install paddlepaddle")
    if sys.platform != "linux":
        raise ConfigError("the simulated card runs on Linux only")
    include = Path(paddle.origin).with_name("include")
    # The interface changes size between Paddle's releases under one version number.
    header = include / "paddle/phi/backends/device_ext.h"
    build = repr((_FLAGS, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"))).encode()
    digest = hashlib.sha256(_SOURCE.read_bytes() + header.read_bytes() + build).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpu-runner"
    path = cache / f"sim-{digest[:16]}" / f"lib{DEVICE_TYPE}.so"
    if not path.exists():
        _compile(include, path)
    return path


def _compile(include: Path, path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise ConfigError(
            f"the simulated card compiles a small plugin on first use, and found no C++ compiler "
            f"called {compiler[0]!r}; install g++, or name another in CXX"
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several processes may get here at once. Each renames a finished file into place.
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as scratch:
            built = Path(scratch) / path.name
            command = [*compiler, *_FLAGS, f"-I{include}", str(_SOURCE), "-o", str(built), "-ldl"]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                raise ConfigError(f"the simulated card's plugin did not compile:\n{result.stderr}")
            built.replace(path)
    except OSError as error:
        raise ConfigError(
            f"the simulated card cannot keep its plugin in {path.parent} ({error.strerror}); "
            f"point XDG_CACHE_HOME at a folder that can be written"
        ) from error
