"""The op contract and its back ends. Only the three functions below are public."""

from hpu_runner.ops.rebuild_padding import rebuild_padding_mixed_v3_1, rebuild_padding_v3_1

__all__ = ["install_simulator", "rebuild_padding_mixed_v3_1", "rebuild_padding_v3_1"]


def install_simulator() -> None:
    """Put the simulated card in place, for a program that imports Paddle before it makes a runner.

    Call it before `import paddle`, whose default device the card becomes. Calling it again does
    nothing.
    """
    from hpu_runner.ops import sim

    sim.install()
