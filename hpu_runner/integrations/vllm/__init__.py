"""A vLLM platform plugin: vLLM's scheduler and OpenAI server over this runner.

vLLM imports this module in every process once the package is installed, so it stays light.
"""

from __future__ import annotations

from importlib.metadata import version

from hpu_runner.errors import ConfigError
from hpu_runner.integrations import BACKEND_VARIABLE, chosen_backend

VLLM_VERSION = "0.30.0"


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
    if installed.partition("+")[0] != VLLM_VERSION:
        raise SystemExit(
            f"hpu-runner works with vLLM {VLLM_VERSION}, and {installed} is installed. vLLM's "
            f"worker interface changes between releases: install vllm=={VLLM_VERSION}, or unset "
            f"{BACKEND_VARIABLE} to run without hpu-runner."
        )
    return f"{__name__}.platform.HpuRunnerPlatform"
