"""A rank above 0: it repeats each of rank 0's calls on a runner of its own.

Run as a module, it is a rank that `Leader` started, and reads its settings from standard input.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections import deque
from multiprocessing.connection import Client
from typing import Any

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import DeviceError, RunnerError
from hpu_runner.model_runner.pending import PendingStep
from hpu_runner.model_runner.runner import ModelRunner
from hpu_runner.ops.groups import Ranks

# Rank 0 sends a batch to submit, or one of these.
READ, STATS, CLOSE = "read", "stats", "close"
CHANNEL_KEY = "channel"


class Follower(ModelRunner):
    def _connect(self, layout: Ranks, address: str | None) -> Ranks:
        from hpu_runner.ops.distributed import Rendezvous

        self._rendezvous = Rendezvous(layout, address)
        with self._rendezvous.guard():
            self._channel = Client(self._rendezvous.look_up(CHANNEL_KEY))
            self._channel.send(layout.world.rank)
        return self._rendezvous.connect(self.config.backend)

    def serve(self) -> None:
        """Until rank 0 closes. Of a replica's ranks, which all get the same, the first answers."""
        unread: deque[PendingStep] = deque()
        while (message := self._receive()) != CLOSE:
            if message in (READ, STATS):
                answer = unread.popleft().result() if message == READ else self.stats()
                if self._ranks.tensor.rank == 0:
                    with self._rendezvous.guard():
                        self._channel.send(answer)
            elif step := self.submit(message):
                unread.append(step)
        self.close()

    def _receive(self) -> Any:
        with self._rendezvous.guard():
            return self._channel.recv()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # rank 0 writes no more, so this returns when it is gone
    os.write(2, b"Error: a rank cannot go on: rank 0 has ended\n")
    os._exit(1)


def _main() -> int:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        Follower.from_config(
            RunnerConfig(**settings["config"]),
            rank=settings["rank"],
            rendezvous=settings["rendezvous"],
        ).serve()
    except RunnerError as error:
        where = "" if isinstance(error, DeviceError) else f"rank {settings['rank']}: "
        print(f"Error: {where}{error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main())
