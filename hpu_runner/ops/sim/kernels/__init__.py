"""The ordinary Paddle kernels that the vendor's plugin registers, with the same dtypes."""

from hpu_runner.ops.sim.kernels import elementwise, indexing, layout, reductions  # noqa: F401
from hpu_runner.ops.sim.kernels.dispatch import register as register_all

__all__ = ["register_all"]
