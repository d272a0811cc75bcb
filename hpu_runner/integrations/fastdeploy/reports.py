"""How a step's tokens reach FastDeploy's engine: as lines of JSON, over a Unix socket."""

from __future__ import annotations

import json
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hpu_runner.model_runner.batch import TokenLogprobs

NO_TOKEN, PREEMPTED = -1, -9  # FastDeploy's codes
_FOLDER = Path("/dev/shm")  # where FastDeploy keeps its own sockets

Row = tuple[list[int], list[float], int]  # a token and its alternatives, their logprobs, its rank


class Entry(NamedTuple):
    """A report has at most one for each slot."""

    slot: int
    token: int  # or PREEMPTED
    error: str | None = None  # then the token is an end token
    logprobs: Row | None = None
    prompt_logprobs: list[Row] | None = None


def as_row(logprobs: TokenLogprobs) -> Row:
    top = logprobs.top
    return [logprobs.token_id, *top], [logprobs.logprob, *top.values()], logprobs.rank


def _path(parallel_config: Any) -> Path:
    """The port is that of no other server or data rank on this machine."""
    return _FOLDER / f"hpu_runner_{parallel_config.local_engine_worker_queue_port}.socket"


class Sender:
    """The worker's end. It connects with its first report, when the engine is surely up."""

    def __init__(self, parallel_config: Any) -> None:
        self._parallel = parallel_config
        self._socket: socket.socket | None = None

    def send(self, report: Sequence[Entry]) -> None:
        if self._parallel.tensor_parallel_rank or not report:
            return  # rank 0 has the same tokens
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.connect(str(_path(self._parallel)))
        self._socket.sendall(json.dumps(report).encode() + b"\n")


class Receiver:
    """The engine's end. It yields reports until the worker ends."""

    def __init__(self, parallel_config: Any) -> None:
        self._path = _path(parallel_config)
        self._path.unlink(missing_ok=True)
        self._listener = socket.create_server(str(self._path), family=socket.AF_UNIX)

    def __iter__(self) -> Iterator[list[Entry]]:
        with self._listener:
            connection, _ = self._listener.accept()
        self._path.unlink(missing_ok=True)
        with connection, connection.makefile("rb") as lines:
            for line in lines:
                yield [Entry(*entry) for entry in json.loads(line)]
