"""What ranks must agree on, so that each joins the same collectives with the same shapes."""

from __future__ import annotations

import secrets

import numpy as np

from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.ops.groups import Ranks


class Lockstep:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.expert_parallel = ranks.expert_parallel
        self.closing = False  # this rank has no more requests to come
        self.others_open = ranks.data.size > 1  # some rank may still get requests

    def largest(self, need: StepShape) -> StepShape:
        """Data-parallel ranks exchange tokens at the experts, so all pad to one shape."""
        if self._ranks.data.size == 1:
            return need
        told = np.array([*need, not self.closing], np.int32)
        *sizes, self.others_open = self._ranks.world.host_max(told).tolist()
        return StepShape(*sizes)

    def fewest(self, count: int) -> int:
        return -int(self._ranks.world.host_max(np.array([-count], np.int32))[0])

    def shared_seed(self) -> int:
        """Ranks that share requests each sample them, and must pick the same tokens."""
        drawn = np.array([secrets.randbits(31), secrets.randbits(31)], np.int32)
        return int.from_bytes(self._ranks.tensor.host_max(drawn).tobytes(), "little")
