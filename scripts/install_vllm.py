"""Install a release of vLLM, less its GPU libraries, for the Python that runs this.

    python scripts/install_vllm.py 0.36.0

vLLM's wheel asks for several GB of CUDA packages that never run over hpu-runner, and has no extra
that leaves them out. So the wheel goes in alone, and then the device-neutral part of what it asks.
"""

import importlib.metadata
import itertools
import subprocess
import sys

TORCH = "torch==2.13.0"  # whichever the wheel names: none of vLLM's compiled kernels is loaded
WITHOUT_DEPENDENCIES = ["xgrammar==0.2.9", "apache-tvm-ffi==0.1.11"]  # they would bring Triton
FIRST_FOR_CUDA = "numba"  # the wheel lists its common requirements, then those for CUDA


def install(*arguments: str) -> None:
    # Few of the files are ever imported, and Python compiles those when they are.
    options = ["--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments], check=True)


def main(release: str) -> None:
    install("--no-deps", f"vllm=={release}", *WITHOUT_DEPENDENCIES)
    importlib.invalidate_caches()
    required = importlib.metadata.requires("vllm")
    common = itertools.takewhile(lambda line: not line.startswith(FIRST_FOR_CUDA), required)
    install(TORCH, *(line for line in common if not line.startswith("xgrammar")))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
