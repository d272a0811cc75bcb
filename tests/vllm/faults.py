"""Faults to plant in a running server's worker, and what its clients must then see."""

import ctypes
from pathlib import Path

import openai
import psutil
import pytest

FLAG = f"--worker-extension-cls={__name__}.Faults"
VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(Path(__file__).parents[2])}


class Faults:
    """vLLM adds these methods to the worker's, and /collective_rpc calls them."""

    def hang(self):
        """As a device call would that never returns, and holds the interpreter's lock."""
        self._watchdog._seconds = 2
        self.runner.submit = lambda batch: ctypes.PyDLL(None).sleep(1000)

    def fail_on_the_last_rank(self):
        if self.rank == self.parallel_config.world_size - 1:
            self.runner.submit = lambda batch: 1 / 0

    def spoil_the_output(self):
        """vLLM's output thread cannot encode this, and ends."""
        self._steps._pooler.finish = lambda pooled, params: object()


def assert_ends_the_server(server, fault, ask, logged):
    family = [root := psutil.Process(server.pid), *root.children(recursive=True)]
    server.post("/collective_rpc", method=fault)
    with pytest.raises((openai.InternalServerError, openai.APIConnectionError)) as caught:
        ask()
    assert not isinstance(caught.value, openai.APITimeoutError)
    with pytest.raises(OSError):
        server.get("/health")
    assert not psutil.wait_procs(family, timeout=100)[1]
    assert root.returncode == 1
    assert logged in server.log.read_text()
