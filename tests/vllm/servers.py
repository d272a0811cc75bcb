"""`vllm serve` as a user starts it, on loopback, for the tests and the benchmark."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import openai

# No usage statistics, and no probing for this machine's outside address.
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
MODEL_NAME = "served"
_START_SECONDS = 280
_THIS_PROCESS_ONLY = ("CUSTOM_DEVICE_ROOT", "VLLM_ENABLE_V1_MULTIPROCESSING")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    log: Path
    pid: int

    def __post_init__(self):
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=120
        )

    def complete(self, prompt, max_tokens=8, temperature=0, stream=False, **options):
        return self.client.completions.create(
            model=MODEL_NAME,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body={"return_token_ids": True, **options},
        )

    def chat(self, content, max_tokens=8, temperature=0, stream=False, **options):
        return self.client.chat.completions.create(
            model=MODEL_NAME,
            messages=[{"role": "user", "content": content}],
            max_tokens=max_tokens,
            temperature=temperature,
            stream=stream,
            extra_body={"return_token_ids": True, **options},
        )

    def get(self, path):
        with _DIRECT.open(self.url + path, timeout=30) as response:
            return response.read().decode()

    def post(self, path, **body):
        return self.client.post(self.url + path, body=body or None, cast_to=str)

    def ask(self, path, **body):
        """An endpoint of vLLM's own, for which the client has no method."""
        return json.loads(self.post(path, **body))

    def metric(self, name, owner="vllm"):
        """The sum over its labels."""
        values = re.findall(rf"^{owner}:{name}(?:{{.*}})? (\S+)$", self.get("/metrics"), re.M)
        assert values, name
        return sum(map(float, values))


def environment(backend):
    inherited = {k: v for k, v in os.environ.items() if k not in _THIS_PROCESS_ONLY}
    return inherited | QUIET | {"HPU_RUNNER_BACKEND": backend}


@contextlib.contextmanager
def serve(model, log, *flags, backend="cpu", **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags]
    command += ["--served-model-name", MODEL_NAME, "--host", "127.0.0.1", "--port", port]
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment(backend) | variables,
            cwd=log.parent,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        server = Server(f"http://127.0.0.1:{port}", log, process.pid)
        _wait_until_healthy(server, process)
        yield server
        process.terminate()
        assert process.wait(60) == 0  # also if a test has already taken its status
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(server, process):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return server.get("/health")
        time.sleep(0.25)
    raise RuntimeError(f"vllm serve did not come up:\n{server.log.read_text()[-8000:]}")
