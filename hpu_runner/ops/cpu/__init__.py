"""Native SIMD kernels and threads. The C++ is in csrc/, and docs/cpu.md explains it."""

from hpu_runner.ops.contract import Backend, BackendOptions


def create(options: BackendOptions) -> Backend:
    from hpu_runner.ops.cpu.backend import CpuBackend

    return CpuBackend(options)
