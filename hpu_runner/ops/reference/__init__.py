"""Plain Paddle in float32, written to be obviously right: the oracle for the other back ends."""

from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.reference.backend import ReferenceBackend


def create(options: BackendOptions) -> Backend:
    return ReferenceBackend(options)
