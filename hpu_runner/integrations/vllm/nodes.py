"""What vLLM's executor needs of a worker on several nodes, and what it leaves undone.

It expects the workers to exchange their queues' addresses, and it watches only its own node's.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import multiprocessing
import os
import signal
import socket
import threading
from typing import Any

import vllm
from vllm.config import ParallelConfig, VllmConfig
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import Handle, MessageQueue
from vllm.logger import init_logger
from vllm.utils.network_utils import get_open_port

from hpu_runner import ConfigError, DeviceError
from hpu_runner.ops.greeting import Terms
from hpu_runner.ops.mesh import Mesh
from hpu_runner.ops.rendezvous import LOOPBACK, Rendezvous

_logger = init_logger("vllm.hpu_runner")
_WATCH_SECONDS = 0.5
_ANSWERS = {"max_chunk_bytes": 2**22, "max_chunks": 6}  # the sizes of vLLM's own queue for them


def settle_addresses(parallel: ParallelConfig) -> None:
    """Before any worker starts: where the ranks meet, and where the engine listens for them."""
    if parallel.nnodes == 1:
        if parallel.world_size > 1 and parallel.master_port == type(parallel).master_port:
            parallel.master_port = get_open_port()  # so that two servers can share a machine
        return
    try:
        parallel.master_addr = socket.gethostbyname(parallel.master_addr)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"--master-addr {parallel.master_addr} has no IPv4 address: {error}"
        ) from None
    if parallel.master_addr == "0.0.0.0":
        raise ConfigError("--master-addr must be an address at which the other nodes reach node 0")
    if parallel.node_rank == 0:  # vLLM would take the default route's, whoever can reach that
        os.environ["VLLM_HOST_IP"] = parallel.master_addr
    else:
        _fail_with_the_workers()


@functools.cache
def _fail_with_the_workers() -> None:
    """A headless node whose worker has died would end with status 0."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    monitor = MultiprocExecutor.start_worker_monitor

    def monitor_and_fail(self: MultiprocExecutor, inline: bool = False) -> None:
        monitor(self, inline)
        if self.is_failed:
            raise SystemExit(1)

    MultiprocExecutor.start_worker_monitor = monitor_and_fail


class WorkersMeeting(Rendezvous):
    """The ranks' rendezvous. With several nodes it is at --master-addr, and then watches them."""

    def __init__(self, config: VllmConfig) -> None:
        self._config, parallel = config, config.parallel_config
        host = parallel.master_addr if parallel.nnodes > 1 else LOOPBACK
        super().__init__(f"{host}:{parallel.master_port}")
        self._leaving = threading.Event()

    def meet(self, rank: int, size: int, terms: Terms) -> Mesh:
        parallel, scheduler = self._config.parallel_config, self._config.scheduler_config
        if parallel.nnodes == 1:
            return super().meet(rank, size, terms)
        _logger.info("Rank %d waits for the other nodes at %s", rank, self._address)
        own = {
            "vLLM": vllm.__version__,
            "--async-scheduling": str(scheduler.async_scheduling),
            "--disable-hybrid-kv-cache-manager": str(scheduler.disable_hybrid_kv_cache_manager),
            "--seed": str(
                self._config.model_config.seed
            ),  # each rank draws requests' seeds from it
            "--runner": self._config.model_config.runner_type,
        }
        mesh = super().meet(rank, size, {**terms, **own})
        parallel_state._INNER_DP_WORLD = _Queues(mesh, parallel)
        far = [r for r in range(size) if r // parallel.local_world_size != parallel.node_rank]
        threading.Thread(target=self._watch, args=(mesh, far), daemon=True).start()
        return mesh

    def leave(self) -> None:
        """From now on, that the others end is no failure."""
        self._leaving.set()

    def _watch(self, mesh: Mesh, far_ranks: list[int]) -> None:
        """An idle worker is in no collective, and vLLM's queues wait for a dead node for ever."""
        parent = multiprocessing.parent_process()
        assert parent and parent.pid
        try:
            while not self._leaving.wait(_WATCH_SECONDS):
                mesh.check(far_ranks)
                if os.getppid() != parent.pid:
                    raise DeviceError(f"rank {mesh.rank} cannot go on: its vLLM process has ended")
        except DeviceError as error:
            if self._leaving.is_set():
                return
            _logger.critical("%s", error)
            # The engine may be waiting for the lost rank's answer, and then sees nothing else.
            if parent.name.startswith("EngineCore") and os.getppid() == parent.pid:
                os.kill(parent.pid, signal.SIGKILL)
            os._exit(1)


class _Queues:
    """Stands in for the torch process group from which the executor asks for a worker's queues.

    That group would listen on all interfaces, and unpickle what the other ranks send.
    """

    def __init__(self, mesh: Mesh, parallel: ParallelConfig) -> None:
        self._mesh, self._parallel = mesh, parallel

    def create_mq_broadcaster(self, external_writer_handle: Handle | None, blocking: bool) -> Any:
        """The engine's calls. Only the workers beside it were given the handle."""
        first, *_ = self._all_handles(external_writer_handle or Handle())
        return MessageQueue.create_from_handle(first, self._mesh.rank)

    def create_single_reader_mq_broadcasters(self, reader_rank_in_group: int) -> Any:
        """This worker's answers, and for the engine, every worker's handle."""
        readers_here = int(self._parallel.node_rank == 0)
        answers = MessageQueue(1, readers_here, connect_ip=self._mesh.host, **_ANSWERS)
        handles = self._all_handles(answers.export_handle())
        return answers, handles if self._mesh.rank == reader_rank_in_group else []

    def _all_handles(self, mine: Handle) -> list[Handle]:
        message = json.dumps(dataclasses.asdict(mine)).encode()
        everyone = range(self._parallel.world_size)
        return [Handle(**json.loads(each)) for each in self._mesh.all_gather(everyone, message)]
