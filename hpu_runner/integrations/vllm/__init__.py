"""A vLLM platform plugin: vLLM's scheduler and OpenAI server over this runner.

vLLM imports this module in every process once the package is installed, so it stays light.
"""

from __future__ import annotations

from importlib.metadata import version

from hpu_runner.errors import ConfigError
from hpu_runner.integrations import BACKEND_VARIABLE, chosen_backend

VLLM_VERSIONS = ("0.30.0", "0.36.0")  # `versions.py` has what differs between them


def register() -> str | None:
    """The entry point: the platform's class, or None to leave vLLM as it is."""
    if not chosen_backend():
        return None
    from hpu_runner.config import RunnerConfig

    # SystemExit, since vLLM swallows a plugin's Exception and goes on without the plugin.
    try:
        RunnerConfig(model="any", backend=chosen_backend())
    except ConfigError as error:
        raise SystemExit(f"hpu-runner: {BACKEND_VARIABLE} is wrong: {error}") from None
    installed = version("vllm")
    if installed.partition("+")[0] not in VLLM_VERSIONS:
        raise SystemExit(
            f"hpu-runner works with vLLM {' or '.join(VLLM_VERSIONS)}, and {installed} is "
            "installed. vLLM's worker interface changes between releases: install one of "
            f"those, or unset {BACKEND_VARIABLE} to run without hpu-runner."
        )
    return f"{__name__}.platform.HpuRunnerPlatform"
