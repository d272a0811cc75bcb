"""The profile logger. A step only joins a queue; a thread formats and writes it."""

from __future__ import annotations

import logging
import threading
from collections import deque
from pathlib import Path

from hpu_runner.errors import ConfigError
from hpu_runner.profiling.files import RotatingFile, rank_path, records_path
from hpu_runner.profiling.record import Run, TimedStep, json_line, text_lines

FLUSH_SECONDS = 0.5  # about what a killed process loses
MAX_WAITING = 20_000  # steps; behind a stalled disk, later ones are dropped
_BATCH = 64  # steps to a write
_CLOSE_SECONDS = 10

_log = logging.getLogger(__name__)


class ProfileWriter:
    """One rank's text log and records, and the thread that appends to them."""

    def __init__(self, log: Path, run: Run, max_file_bytes: int, older_files: int) -> None:
        self._run = run
        self._records: RotatingFile | None = None
        try:
            # A terminal or a pipe has nothing beside it, and takes the text of every rank.
            if not log.exists() or log.is_file():
                log = rank_path(log.resolve(), run.rank)
                log.parent.mkdir(parents=True, exist_ok=True)
                self._records = RotatingFile(records_path(log), max_file_bytes, older_files)
            self._text = RotatingFile(log, max_file_bytes, older_files)
        except OSError as error:
            raise ConfigError(f"cannot write the profile log (HPU_PROFILE_LOG): {error}") from None
        self._waiting: deque[TimedStep] = deque()
        self._dropped = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="profile-writer", daemon=True)
        self._thread.start()

    def put(self, step: TimedStep) -> None:
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(step)
        else:
            self._dropped += 1

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)
        if lost := self._dropped + len(self._waiting):
            _log.warning("The profile log lacks %d steps: the disk did not keep up", lost)

    def _work(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            self._drain()
        self._drain()
        self._text.close()
        if self._records:
            self._records.close()

    def _drain(self) -> None:
        while count := min(len(self._waiting), _BATCH):
            steps = [self._waiting.popleft() for _ in range(count)]
            if self._records:
                self._records.append(b"".join(json_line(step, self._run) for step in steps))
            if text := "".join(text_lines(step, self._run) for step in steps if not step.warmup):
                self._text.append(text.encode())
