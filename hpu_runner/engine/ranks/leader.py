"""Rank 0 of an engine: it has the other ranks repeat each call that it makes on its own runner."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import cache, partial
from typing import Any

from hpu_runner.config import RunnerConfig
from hpu_runner.engine.ranks.channels import (
    CLOSE,
    READ,
    STATS,
    Channel,
    Forward,
    Sample,
    SetAdapter,
    channels_to_followers,
)
from hpu_runner.engine.ranks.follower import follow
from hpu_runner.engine.ranks.launch import ChildRanks
from hpu_runner.environment import launched_rank
from hpu_runner.errors import DeviceError, RunnerError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput
from hpu_runner.model_runner.lockstep import require_one_node
from hpu_runner.model_runner.pending import LaunchedStep, PendingStep
from hpu_runner.model_runner.runner import ModelRunner
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.files.hub import find_adapter_folder


class Leader:
    """All the ranks of an engine, driven as one. `runner` is rank 0's own, ready to serve.

    It starts the other ranks, unless a launcher has. In a launched process of another rank,
    making a `Leader` serves rank 0 and then exits.
    """

    def __init__(self, config: RunnerConfig) -> None:
        require_one_node(config)
        if launched_rank():
            follow(ModelRunner(config, table_per_group=True))
            raise SystemExit(0)
        self._pid = os.getpid()
        self._channels: list[Channel] = []
        self._ended = False
        self._launched: LaunchedStep | None = None
        # The folders, so that the others find the same files without asking the hub again.
        folder = Checkpoint.open(config.model, config.revision).folder
        draft = config.speculative_model and Checkpoint.open(config.speculative_model).folder
        local = config.replace(model=folder, revision=None, speculative_model=draft)
        self._children = ChildRanks(local)
        try:
            if launched_rank() is None:
                self.runner = ModelRunner(
                    config, rank=0, rendezvous=self._children, table_per_group=True
                )
            else:
                self.runner = ModelRunner(config, table_per_group=True)
                atexit.register(self.close)  # or the others would take the exit for a crash
        except BaseException:
            self._children.kill()
            raise
        with self._all_or_none():
            self._channels = channels_to_followers(self.runner.ranks.world)
            self.runner.load_model()
            self.runner.allocate_cache()
            self.runner.warm_up()

    def submit(self, batches: Sequence[ModelForwardBatch]) -> PendingStep | None:
        """One step, with a batch for each replica."""
        with self._all_or_none():
            self._tell(batches)
            own = self.runner.submit(batches[0])
        return own and PendingStep(cache(partial(self._read, own)))

    def load_lora(self, name: str, folder: str | os.PathLike[str]) -> None:
        """What rank 0 accepts, all do. So a refusal leaves the ranks in step."""
        self.runner.load_lora(name, folder)
        self._tell_all(SetAdapter(name, str(find_adapter_folder(os.fspath(folder)))))

    def unload_lora(self, name: str) -> None:
        self.runner.unload_lora(name)
        self._tell_all(SetAdapter(name, None))

    def forward(self, batches: Sequence[ModelForwardBatch]) -> Mapping[str, Sequence[int]]:
        """The first half of `submit`. Returns the drafts that the step verifies, by runner id."""
        with self._all_or_none():
            self._tell([Forward(batch) for batch in batches])
            self._launched = self.runner.forward(batches[0])
            drafts = dict(self._launched.draft_token_ids) if self._launched else {}
            for other in self._answers():
                drafts.update(other)
        return drafts

    def sample(self, bitmasks: Sequence[Mapping[str, Ints]]) -> PendingStep | None:
        """The second half, with each replica's bitmasks. The last step may be read before it."""
        launched, self._launched = self._launched, None
        with self._all_or_none():
            self._tell([Sample(own) for own in bitmasks])
            own = launched.sample(bitmasks[0]) if launched else None
        return own and PendingStep(cache(partial(self._read, own)))

    def stats(self) -> dict[str, Any]:
        """Tokens are summed over the replicas. Steps and the device's counters are rank 0's."""
        stats = self.runner.stats()
        with self._all_or_none():
            for other in self._ask(STATS):
                for name in (
                    "scheduled_tokens",
                    "padded_tokens",
                    "draft_tokens",
                    "accepted_tokens",
                ):
                    stats[name] += other[name]
        return stats

    def close(self) -> None:
        """In a forked child this frees the child's memory, and leaves the ranks to the parent."""
        if not self._ended and os.getpid() == self._pid:
            with suppress(DeviceError), self._all_or_none():
                self._tell([CLOSE] * self.runner.ranks.data.size)
                self.runner.close()
                self._children.wait()
        self._end()

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RunnerError(
                f"this engine's ranks serve process {self._pid}, of which this one is a fork; "
                "make an engine of several ranks after forking"
            )

    def _read(self, own: PendingStep) -> ModelRunnerOutput:
        """All replicas' outputs as one. Steps must be read in order."""
        with self._all_or_none():
            others = self._ask(READ)
            output = own.result()
        for field in fields(output):
            merged = getattr(output, field.name)
            for other in others:
                merge = merged.extend if isinstance(merged, list) else merged.update
                merge(getattr(other, field.name))
        return output

    def _tell(self, by_replica: Sequence[object]) -> None:
        for channel in self._channels:
            channel.send(by_replica[channel.rank // self.runner.ranks.tensor.size])

    def _tell_all(self, message: SetAdapter) -> None:
        """Waits until all have acted on it, since the caller may then delete the files."""
        with self._all_or_none():
            self._tell([message] * self.runner.ranks.data.size)
            for channel in self._channels:
                channel.receive()

    def _ask(self, question: str) -> list[Any]:
        """The answer of each replica but this one."""
        self._tell([question] * self.runner.ranks.data.size)
        return self._answers()

    def _answers(self) -> list[Any]:
        width = self.runner.ranks.tensor.size
        return [each.receive() for each in self._channels if each.rank % width == 0]

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """After any failure the ranks are out of step for good, so end them."""
        self.check_process()
        try:
            yield
        except BaseException:
            self._end()
            raise

    def _end(self) -> None:
        self._ended = True
        atexit.unregister(self.close)
        self._children.kill()
        while self._channels:
            self._channels.pop().close()
        self.runner.ranks.world.close()  # first, or closing the runner would wait for the others
        with suppress(DeviceError):
            self.runner.close()
