"""A process with limits on time and memory, for untrusted chat templates and grammars."""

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
from hpu_runner.text.limited_worker import MAX_ERROR_CHARACTERS, MAX_SECONDS, Answer

_DEATHS = {
    -signal.SIGPROF: f"ran for more than {MAX_SECONDS:g} seconds, the limit",
    -signal.SIGSEGV: "is nested too deeply",
    -signal.SIGABRT: "needs more memory than it may have",
}


class LimitedProcess:
    """Calls a module's `answer` within the limits. The process starts with the first call."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._import_path = [str(Path(entry).absolute()) for entry in sys.path]
        self._worker: _Worker | None = None

    def ask(self, subject: str, request: Mapping[str, Any]) -> str:
        """The answer's text. An error is a `RequestError` that starts with `subject`."""
        try:
            line = json.dumps(request, default=_plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{subject} takes only what JSON can hold: {error}") from None
        try:
            if self._worker is None or not self._worker.is_ready():
                self._worker = _Worker(self._module, self._import_path)
            answer = self._worker.ask(line)
        except BaseException as error:
            self.close()  # or the next request would get this one's answer
            if isinstance(error, OSError):
                raise RequestError(f"{subject}'s process failed: {error}") from None
            raise
        if "error" in answer:
            raise RequestError(f"{subject} {answer['error'][:MAX_ERROR_CHARACTERS]}")
        return answer["text"]

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
            self._worker = None


class _Worker:
    """One running process. It ends with this object, or when its parent dies."""

    def __init__(self, module: str, import_path: list[str]) -> None:
        program = (
            "import sys; sys.path[:] = sys.argv[1:]; "
            f"from {module} import answer; from {__package__}.limited_worker import serve; "
            "serve(answer)"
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

    def ask(self, line: bytes) -> Answer:
        self._socket.sendall(line, socket.MSG_NOSIGNAL)
        with self._socket.makefile("rb") as answers:
            reply = answers.readline()
        if reply.endswith(b"\n"):
            answer: Answer = json.loads(reply)
            return answer
        status = self._process.wait()
        return {"error": _DEATHS.get(status, f"ended its process, with status {status}")}


def _end(process: subprocess.Popen[bytes], connection: socket.socket, parent: int) -> None:
    connection.close()
    if os.getpid() == parent:
        process.kill()
        process.wait()


def _plain(value: object) -> object:
    """What JSON has no form for. Most of it, such as a message's time, no template reads."""
    return dict(value) if isinstance(value, Mapping) else str(value)
