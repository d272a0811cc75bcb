"""The op contract and its back ends. Only the two functions below are public."""

from hpu_runner.ops.rebuild_padding import rebuild_padding_mixed_v3_1, rebuild_padding_v3_1

__all__ = ["rebuild_padding_mixed_v3_1", "rebuild_padding_v3_1"]
