"""Rank 0's runner, which has the other ranks repeat its calls, and starts them if none has."""

from __future__ import annotations

import atexit
import json
import subprocess
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from functools import cache, partial
from multiprocessing.connection import Connection, Listener
from typing import Any

from hpu_runner.config import RunnerConfig
from hpu_runner.engine.ranks import follower
from hpu_runner.engine.ranks.replicas import ReplicaBatches
from hpu_runner.errors import DeviceError
from hpu_runner.model_runner.batch import ModelRunnerOutput
from hpu_runner.model_runner.batch_forms import AnyBatch
from hpu_runner.model_runner.lockstep import launched_rank
from hpu_runner.model_runner.pending import PendingStep
from hpu_runner.model_runner.runner import ModelRunner
from hpu_runner.ops.groups import Ranks, free_port

_EXIT_SECONDS = 10


def start_ranks(config: RunnerConfig) -> ModelRunner:
    """Rank 0's runner. In a launched process of another rank, this serves and then exits."""
    if launched_rank():
        follower.Follower.from_config(config).serve()
        raise SystemExit(0)
    if launched_rank() == 0:
        leader = Leader(config)
        atexit.register(leader.close)  # or the others would take the exit for a crash
    else:
        leader = Leader(config, rank=0, rendezvous=f"127.0.0.1:{free_port()}")
    with leader.all_or_none():
        leader.load_model()
        leader.allocate_cache()
        leader.warm_up()
    return leader


def _kill(children: dict[int, subprocess.Popen[bytes]]) -> None:
    for child in children.values():
        child.kill()
    for child in children.values():
        child.communicate()
    children.clear()


class Leader(ModelRunner):
    def _connect(self, layout: Ranks, address: str | None) -> Ranks:
        from hpu_runner.ops.distributed import Rendezvous

        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._end_children = weakref.finalize(self, _kill, self._children)
        self._channels: dict[int, Connection] = {}
        self._rendezvous = Rendezvous(layout, address)
        others = range(1, layout.world.size)
        # A socket in a folder that only this user can open, since what crosses it is pickled.
        with Listener(family="AF_UNIX", backlog=len(others)) as listener, ExitStack() as on_failure:
            on_failure.callback(self._end_children)
            self._rendezvous.publish(follower.CHANNEL_KEY, str(listener.address))
            if address:
                self._children.update((rank, self._start(rank, address)) for rank in others)
            pids = {rank: child.pid for rank, child in self._children.items()}
            ranks = self._rendezvous.connect(self.config.backend, pids)
            with self._rendezvous.guard():
                accepted = [listener.accept() for _ in others]
                self._channels = {channel.recv(): channel for channel in accepted}
            on_failure.pop_all()
        return ranks

    def _start(self, rank: int, address: str) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(
            [sys.executable, "-m", follower.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C goes to rank 0 alone, which ends the others
            bufsize=0,
        )
        config = self.config.replace(model=self.model_folder).model_dump()
        assert child.stdin
        settings = {"config": config, "rank": rank, "rendezvous": address}
        child.stdin.write(json.dumps(settings).encode() + b"\n")
        return child

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """After any failure the ranks are out of step for good, so end them."""
        try:
            yield
        except BaseException:
            self._disband()
            raise

    def submit(self, model_forward_batch: AnyBatch = None) -> PendingStep | None:
        batches: Sequence[AnyBatch] = [model_forward_batch]
        if isinstance(model_forward_batch, ReplicaBatches):
            batches = model_forward_batch.batches
        with self.all_or_none():
            self._tell(batches)
            step = super().submit(batches[0])
        return step and PendingStep(cache(partial(self._read, step)))

    def _read(self, own: PendingStep) -> ModelRunnerOutput:
        """All replicas' outputs as one. Steps must be read in order."""
        with self.all_or_none():
            others = self._ask(follower.READ)
            output = own.result()
        for field in fields(output):
            merged = getattr(output, field.name)
            for other in others:
                merge = merged.extend if isinstance(merged, list) else merged.update
                merge(getattr(other, field.name))
        return output

    def stats(self) -> dict[str, Any]:
        """Tokens are summed over the replicas. Steps and the device's counters are rank 0's."""
        stats = super().stats()
        for other in self._ask(follower.STATS):
            for name in ("scheduled_tokens", "padded_tokens"):
                stats[name] += other[name]
        return stats

    def close(self) -> None:
        with suppress(DeviceError, subprocess.TimeoutExpired), self.all_or_none():
            self._tell([follower.CLOSE] * self.config.data_parallel_size)
            super().close()
            for child in self._children.values():
                child.wait(_EXIT_SECONDS)
        self._disband()

    def _tell(self, by_replica: Sequence[object]) -> None:
        with self._rendezvous.guard():
            for rank, channel in self._channels.items():
                channel.send(by_replica[rank // self.config.tensor_parallel_size])

    def _ask(self, question: str) -> list[Any]:
        """The answer of each replica but this one."""
        stride = self.config.tensor_parallel_size
        self._tell([question] * self.config.data_parallel_size)
        with self._rendezvous.guard():
            return [
                channel.recv() for rank, channel in self._channels.items() if rank % stride == 0
            ]

    def _disband(self) -> None:
        self._end_children()
        while self._channels:
            self._channels.popitem()[1].close()
        self._executor = None
        super().close()
