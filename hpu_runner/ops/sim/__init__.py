"""The simulated card: the `hpu` back end's own code, on a Paddle device made of host memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hpu_runner.ops.sim import plugin

if TYPE_CHECKING:
    from hpu_runner.ops.contract import Backend, BackendOptions


def install() -> None:
    """Put the card where `import paddle` will find it. It becomes Paddle's default device."""
    plugin.load().register_kernels = _register_kernels


def _register_kernels() -> None:
    from hpu_runner.ops.sim import kernels, links

    kernels.register_all()
    links.register()


def create(options: BackendOptions) -> Backend:
    install()
    from hpu_runner.ops.sim.backend import SimBackend

    return SimBackend(options)
