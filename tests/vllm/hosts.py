"""Two hosts on one machine: network namespaces of the test's own, with one link between them."""

import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.vllm.servers import environment

LINK = "wire"
_NETWORK_NAMESPACE = 0x40000000  # CLONE_NEWNET


@dataclass
class Host:
    name: str
    address: str

    def ip(self, *words):
        subprocess.run(["ip", "-n", self.name, *words], check=True)

    def inside(self, *command):
        return ["ip", "netns", "exec", self.name, *map(str, command)]

    def listening(self):
        """The address of each TCP or UDP socket that waits for callers, without its port."""
        lines = subprocess.check_output(self.inside("ss", "-Hltun"), text=True).splitlines()
        return sorted(line.split()[4].rpartition(":")[0] for line in lines)

    @contextlib.contextmanager
    def entered(self):
        """Meanwhile this thread, and what it starts, is on this host."""

        def enter(namespace):
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NETWORK_NAMESPACE):
                raise OSError(ctypes.get_errno(), "setns")

        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/run/netns", self.name).open() as here,
        ):
            enter(here)
            try:
                yield
            finally:
                enter(home)

    @contextlib.contextmanager
    def headless(self, model, log, *flags, backend="cpu", **variables):
        """`vllm serve` as node 1."""
        vllm = Path(sys.executable).with_name("vllm")
        with log.open("w") as output:
            process = subprocess.Popen(
                self.inside(vllm, "serve", model, *flags, "--headless", "--node-rank=1"),
                env=environment(backend) | variables,
                cwd=log.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def two_hosts():
    """Neither can reach anything but the other. The link goes with the namespaces."""
    stem = f"hpu-runner-test-{secrets.token_hex(4)}"
    first, second = hosts = [Host(f"{stem}-{n}", f"192.0.2.{n}") for n in (1, 2)]
    with contextlib.ExitStack() as made:
        for host in hosts:
            subprocess.run(["ip", "netns", "add", host.name], check=True)
            made.callback(subprocess.run, ["ip", "netns", "delete", host.name], check=True)
        first.ip(
            "link", "add", "name", LINK, "type", "veth", "peer", "name", LINK, "netns", second.name
        )
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", LINK)
            host.ip("link", "set", "dev", LINK, "up")
            host.ip("link", "set", "dev", "lo", "up")
        yield hosts
