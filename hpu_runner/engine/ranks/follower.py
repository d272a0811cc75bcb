"""A rank above 0: it repeats each of rank 0's calls on a runner of its own."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections import deque
from contextlib import closing

from hpu_runner.config import RunnerConfig
from hpu_runner.engine.ranks.channels import (
    CLOSE,
    READ,
    STATS,
    Forward,
    Sample,
    SetAdapter,
    channel_to_leader,
)
from hpu_runner.errors import DeviceError, RunnerError
from hpu_runner.model_runner.pending import LaunchedStep, PendingStep
from hpu_runner.model_runner.runner import ModelRunner
from hpu_runner.ops.rendezvous import Rendezvous


def follow(runner: ModelRunner) -> None:
    """Start `runner` and serve until rank 0 closes. A replica's first rank answers for it."""
    unread: deque[PendingStep] = deque()
    launched: LaunchedStep | None = None
    with closing(channel_to_leader(runner.ranks.world)) as channel:
        runner.load_model()
        runner.allocate_cache()
        runner.warm_up()
        while (message := channel.receive()) != CLOSE:
            if message in (READ, STATS):
                answer = unread.popleft().result() if message == READ else runner.stats()
                if runner.ranks.tensor.rank == 0:
                    channel.send(answer)
            elif isinstance(message, SetAdapter):
                if message.folder is None:
                    runner.unload_lora(message.name)
                else:
                    runner.load_lora(message.name, message.folder)
                channel.send(None)
            elif isinstance(message, Forward):
                launched = runner.forward(message.batch)
                if runner.ranks.tensor.rank == 0:
                    channel.send(launched.draft_token_ids if launched else {})
            elif isinstance(message, Sample):
                if launched:
                    unread.append(launched.sample(message.bitmasks))
            elif step := runner.submit(message):
                unread.append(step)
        runner.close()


def main() -> int:
    """The program of a rank that rank 0 started. Its settings come on standard input."""
    if not (line := sys.stdin.readline()):
        return 1
    settings = json.loads(line)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        config = RunnerConfig(**settings["config"])
        rank, rendezvous = settings["rank"], Rendezvous(settings["rendezvous"], settings["key"])
        follow(ModelRunner(config, rank=rank, rendezvous=rendezvous, table_per_group=True))
    except RunnerError as error:
        where = "" if isinstance(error, DeviceError) else f"rank {settings['rank']}: "
        print(f"Error: {where}{error}", file=sys.stderr)
        return 1
    return 0


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # rank 0 writes no more, so this returns when it is gone
    try:
        os.write(2, b"Error: a rank cannot go on: rank 0 has ended\n")
    finally:
        os._exit(1)
