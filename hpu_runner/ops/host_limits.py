"""What this process may use of its machine: cores and memory."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# Of a limit on address space, this is left for what comes later: threads' stacks and heaps, the
# tokenizer, and Python's objects.
_SPARE_ADDRESSES = 256 * 2**20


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


def memory_for_rank(local_ranks: int) -> int:
    """Bytes that this process can still take, when so many ranks share the machine."""
    limits = [available_memory() // local_ranks]
    used = psutil.Process().memory_info()
    for kind, taken in (
        (resource.RLIMIT_AS, used.vms),  # ulimit -v
        (resource.RLIMIT_DATA, getattr(used, "data", 0)),  # ulimit -d
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left = limit - taken
            limits.append(max(left - _SPARE_ADDRESSES, left // 2, 0))
    return min(limits)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that the machine and this process's control groups have to spare."""
    limits = [int(psutil.virtual_memory().available)]
    if _words(root / "proc/sys/vm/overcommit_memory") == ["2"]:  # untouched pages count too
        kib = dict(line.split()[:2] for line in _read(root / "proc/meminfo").splitlines())
        limits.append(1024 * (int(kib["CommitLimit:"]) - int(kib["Committed_AS:"])))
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
