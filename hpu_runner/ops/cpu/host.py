"""What this process may use of its machine: instructions, cores and memory."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from hpu_runner.errors import ConfigError
from hpu_runner.ops.cpu import _native

PATH_VARIABLE = "HPU_RUNNER_CPU_ISA"


def choose_path() -> str:
    supported = _native.supported_paths()
    path = os.environ.get(PATH_VARIABLE) or supported[0]
    if path not in supported:
        raise ConfigError(f"{PATH_VARIABLE} is {path!r}, but this CPU runs {', '.join(supported)}")
    return path


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:  # without a limit, there is just the period
            limits.append(max(1, quota[0] // quota[1]))
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    limits = [int(psutil.virtual_memory().available)]
    for group in _control_groups(root, "memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            # Cached files count against the limit too, but give way.
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            limits.append(limit - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(0, min(limits))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and all above it, in version 1 or 2. Some may not be mounted."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / g for g in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which both mean no limit."""
    return [int(word) for word in _words(path) if word.isdigit()]
