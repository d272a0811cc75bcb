"""The engine's end of the process in `template_worker.py`: starts it, asks it and ends it."""

from __future__ import annotations

import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpu_runner.errors import RequestError

MAX_SECONDS = 2.0  # of CPU time for one chat
MAX_BYTES = 512 * 2**20


class TemplateProcess:
    """Renders templates within the limits above. The process starts with the first chat."""

    def __init__(self) -> None:
        self._import_path = [str(Path(entry).absolute()) for entry in sys.path]
        self._worker: _Worker | None = None

    def render(self, source: str, variables: dict[str, Any], max_characters: int) -> str:
        request = {"source": source, "variables": variables, "max_characters": max_characters}
        try:
            line = json.dumps(request, default=_plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"a chat should hold only what JSON can: {error}") from None
        try:
            if self._worker is None or not self._worker.is_ready():
                self._worker = _Worker(self._import_path)
            answer = self._worker.ask(line)
        except BaseException as error:
            self.close()  # or the next chat would get this one's answer
            if isinstance(error, OSError):
                raise RequestError(f"the chat template's process failed: {error}") from None
            raise
        if "error" in answer:
            raise RequestError(f"the chat template {answer['error']}")
        return answer["text"]

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
            self._worker = None


class _Worker:
    """One running process. It ends with this object, or when its parent dies."""

    def __init__(self, import_path: list[str]) -> None:
        program = (
            "import sys; sys.path[:] = sys.argv[1:]; "
            f"from {__package__}.template_worker import serve; serve({MAX_SECONDS}, {MAX_BYTES})"
        )
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program, *import_path],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                start_new_session=True,  # Ctrl-C is for the engine
            )
        self._parent = os.getpid()
        self.end = weakref.finalize(self, _end, self._process, self._socket, self._parent)

    def is_ready(self) -> bool:
        """False in a forked child, which must not share its parent's worker."""
        return os.getpid() == self._parent and self._process.poll() is None

    def ask(self, line: bytes) -> dict[str, str]:
        self._socket.sendall(line, socket.MSG_NOSIGNAL)
        with self._socket.makefile("rb") as answers:
            reply = answers.readline()
        if reply.endswith(b"\n"):
            answer: dict[str, str] = json.loads(reply)
            return answer
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return {"error": f"ran for more than {MAX_SECONDS:g} seconds, the limit"}
        return {"error": f"ended its process, with status {status}"}


def _end(process: subprocess.Popen[bytes], connection: socket.socket, parent: int) -> None:
    connection.close()
    if os.getpid() == parent:
        process.kill()
        process.wait()


def _plain(value: object) -> object:
    """What JSON has no form for. Most of it, such as a message's time, no template reads."""
    return dict(value) if isinstance(value, Mapping) else str(value)
