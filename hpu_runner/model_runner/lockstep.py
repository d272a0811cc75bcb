"""What ranks must agree on, so that each joins the same collectives with the same shapes."""

from __future__ import annotations

import secrets

import numpy as np

from hpu_runner import environment
from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.ops.groups import Ranks


def require_one_node(config: RunnerConfig) -> None:
    if config.nnodes > 1:
        raise ConfigError(
            f"nnodes is {config.nnodes}, and nothing here starts ranks on other machines: run "
            "`vllm serve --nnodes`, or give each ModelRunner its rank and rendezvous"
        )


def lay_out_ranks(config: RunnerConfig, rank: int | None, rendezvous: object) -> Ranks:
    tensor, data = config.tensor_parallel_size, config.data_parallel_size
    size = tensor * data
    if size == 1:
        rank = 0
    elif rank is None or rendezvous is None:
        require_one_node(config)
        rank = environment.launched_rank()
        if rank is None or rendezvous is not None:
            raise ConfigError(
                f"{size} ranks need a process each: use Engine, which starts them, or "
                "paddle.distributed.launch, or give each ModelRunner its rank and rendezvous"
            )
        if (launched := environment.LAUNCHED_RANKS.read()) != size:
            raise ConfigError(
                f"{launched} processes were launched, but tensor_parallel_size times "
                f"data_parallel_size is {size}"
            )
    if not 0 <= rank < size:
        raise ConfigError(f"rank is {rank}, and must be from 0 to {size - 1}")
    return Ranks.laid_out(rank, tensor, data, config.enable_expert_parallel, config.nnodes)


class Lockstep:
    """One rank's side of the agreements between ranks."""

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
        """The first agreement after loading, which takes each rank its own time."""
        self._ranks.world.wait_for_all()
        return -int(self._ranks.world.host_max(np.array([-count], np.int32))[0])

    def shared_seed(self) -> int | None:
        """Ranks that share requests each sample them, and must pick the same tokens."""
        if self._ranks.tensor.size == 1:
            return None
        drawn = np.array([secrets.randbits(31), secrets.randbits(31)], np.int32)
        return int.from_bytes(self._ranks.tensor.host_max(drawn).tobytes(), "little")
