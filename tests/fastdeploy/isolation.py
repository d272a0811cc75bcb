"""Run the real FastDeploy where nothing can reach it and nothing outlives it.

Its queues listen on all interfaces, and it leaves processes, a System V queue and files behind.
So it gets a network with only loopback, and its own processes, IPC and /dev/shm.
"""

import importlib.machinery
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

UNSHARE = [
    *("unshare", "--map-root-user", "--net", "--ipc"),
    *("--pid", "--fork", "--kill-child", "--mount-proc"),
]
SET_UP = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'

needs_fastdeploy = pytest.mark.skipif(
    not importlib.machinery.PathFinder.find_spec("fastdeploy") or not shutil.which("unshare"),
    reason="needs FastDeploy (see docs/fastdeploy.md) and unshare",
)


def start(script, arguments, folder, **variables):
    """Start a script of this folder with the plugins on, in `folder`, with pipes for text."""
    (folder / "metrics").mkdir(exist_ok=True)
    environment = os.environ | {
        "FD_PLUGINS": "hpu_runner",
        "HPU_RUNNER_BACKEND": "cpu",
        "PROMETHEUS_MULTIPROC_DIR": str(folder / "metrics"),
        "no_proxy": "127.0.0.1",
        **variables,
    }
    environment.pop("CUSTOM_DEVICE_ROOT", None)  # the simulated card of the tests' own process
    # With -m, this folder's parent stays off the path, where it would pass for the package.
    root = Path(__file__).parents[2]
    environment["PYTHONPATH"] = os.pathsep.join([str(root), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", f"tests.fastdeploy.{script}", *map(str, arguments)]
    return subprocess.Popen(
        [*UNSHARE, "sh", "-c", SET_UP, "sh", *command],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
