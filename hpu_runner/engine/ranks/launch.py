"""Starts the processes of the ranks above 0, for an engine that no launcher started."""

from __future__ import annotations

import json
import os
import secrets
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import hpu_runner
from hpu_runner.config import RunnerConfig
from hpu_runner.errors import DeviceError
from hpu_runner.ops.rendezvous import LOOPBACK, Rendezvous

_EXIT_SECONDS = 10
_FOLLOWER = "hpu_runner.engine.ranks.follower"
# Not `python -m`, which would import from the current folder before anywhere else.
_PROGRAM = """\
import sys
module, *sys.path[:] = sys.argv[1:]
import hpu_runner
del sys.path[0]
sys.exit(__import__(module, fromlist=["main"]).main())
"""
_FLAGS = {"ignore_environment": "-E", "no_user_site": "-s", "dont_write_bytecode": "-B"}


class ChildRanks(Rendezvous):
    """A rendezvous whose other ranks are children of this process, started once it listens."""

    def __init__(self, config: RunnerConfig) -> None:
        super().__init__(f"{LOOPBACK}:0", key=secrets.token_hex(16))
        self._config = config
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self.kill = weakref.finalize(self, _kill, self._children)
        _families.add(self)

    def announce(self, address: str) -> None:
        config = self._config
        for rank in range(1, config.tensor_parallel_size * config.data_parallel_size):
            child = self._children[rank] = subprocess.Popen(
                _command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C goes to rank 0 alone, which ends the others
                bufsize=0,
            )
            assert child.stdin
            given = config.model_dump(exclude_unset=True)
            settings = {"config": given, "rank": rank, "rendezvous": address, "key": self._key}
            with suppress(BrokenPipeError):  # `check_others` will name it
                child.stdin.write(json.dumps(settings).encode() + b"\n")

    def check_others(self) -> None:
        for rank, child in self._children.items():
            if child.poll() is not None:
                raise DeviceError(
                    f"rank 0 cannot go on: rank {rank} (process {child.pid}) has ended"
                )

    def wait(self) -> None:
        """Give children that were told to close some time to write out their profiles."""
        with suppress(subprocess.TimeoutExpired):
            for child in self._children.values():
                child.wait(_EXIT_SECONDS)


def _command() -> list[str]:
    """A Python that finds this very package, and then searches the folders that rank 0 does.

    The path's relative entries are left out, since the current folder may have changed.
    """
    flags = [flag for name, flag in _FLAGS.items() if getattr(sys.flags, name)]
    home = Path(hpu_runner.__file__).parents[1]
    folders = [str(entry) for entry in (str(home), *sys.path) if Path(entry).is_absolute()]
    return [sys.executable, *flags, "-c", _PROGRAM, _FOLLOWER, *folders]


def _kill(children: dict[int, subprocess.Popen[bytes]]) -> None:
    for child in children.values():
        child.kill()
    for child in children.values():
        child.communicate()
    children.clear()


def _disown() -> None:
    """After a fork: the ranks are the parent's, and watch their pipes to learn of its end."""
    for family in _families:
        for child in family._children.values():
            assert child.stdin
            child.stdin.close()
            child.returncode = 0  # or Popen would warn that it is still running
        family._children.clear()


_families: weakref.WeakSet[ChildRanks] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown)
