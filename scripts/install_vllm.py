"""Install vLLM, less its GPU libraries, for the Python that runs this. Install hpu-runner first.

vLLM's wheel asks for several GB of CUDA packages that never run over hpu-runner, and has no extra
that leaves them out. So the wheel goes in alone, and then the device-neutral part of what it asks.
"""

import importlib.metadata
import itertools
import subprocess
import sys

from hpu_runner.integrations.vllm import VLLM_VERSION

# vLLM imports xgrammar whether or not it is used, and xgrammar would bring Triton.
WITHOUT_DEPENDENCIES = [f"vllm=={VLLM_VERSION}", "xgrammar==0.2.9", "apache-tvm-ffi==0.1.11"]
FIRST_FOR_CUDA = "numba"  # the wheel lists its common requirements, then those for CUDA


def install(*arguments: str) -> None:
    # Few of the files are ever imported, and Python compiles those when they are.
    options = ["--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments], check=True)


def main() -> None:
    install("--no-deps", *WITHOUT_DEPENDENCIES)
    importlib.invalidate_caches()
    required = importlib.metadata.requires("vllm")
    common = itertools.takewhile(lambda line: not line.startswith(FIRST_FOR_CUDA), required)
    torch = next(line for line in required if line.startswith("torch=="))
    install(torch, *(line for line in common if not line.startswith("xgrammar")))


if __name__ == "__main__":
    main()
