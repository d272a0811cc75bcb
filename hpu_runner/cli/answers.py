"""Writes the answers of `generate` in input order, each as soon as those before it are out."""

from __future__ import annotations

import textwrap
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hpu_runner.cli.jsonl import Line
from hpu_runner.cli.output import one_line, printable, warn, write, write_json

if TYPE_CHECKING:
    from hpu_runner.engine.results import Delta, Result

_LOGPROBS = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")


@dataclass
class Answer:
    """A request line, and what has come of it so far."""

    line: Line
    unwritten: list[str] = field(default_factory=list)  # its text so far
    started: bool = False
    result: Result | None = None
    error: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.result is not None or self.error is not None

    def add(self, delta: Delta) -> None:
        if delta.text is not None:
            self.unwritten.append(delta.text)
        elif delta.result is not None:
            self.unwritten.append(" ".join(map(str, delta.result.token_ids)))
        if delta.result is not None:
            self.result, self.error = delta.result, delta.result.error


class AnswerWriter:
    """The answers that are yet to be written, in input order."""

    def __init__(self, *, as_json: bool, headings: bool, on_end: Callable[[], object]) -> None:
        self.ended = self.failed = 0
        self._as_json, self._headings, self._on_end = as_json, headings, on_end
        self._queue: deque[Answer] = deque()
        self._hid_logprobs = False

    def is_idle(self) -> bool:
        return not self._queue

    def expect(self, line: Line) -> Answer:
        self._queue.append(Answer(line))
        return self._queue[-1]

    def flush(self) -> None:
        while self._queue:
            answer = self._queue[0]
            if not self._as_json:
                self._write_text(answer)
            if not answer.has_ended:
                return
            self._queue.popleft()
            if self._as_json:
                write_json(_record(answer))
            self.ended += 1
            self.failed += answer.error is not None
            self._on_end()

    def close(self) -> None:
        """For a run that is cut short: write the finished answers that wait behind unfinished."""
        if self._queue and self._queue[0].started and not self._queue[0].has_ended:
            write("\n")
        self._queue = deque(answer for answer in self._queue if answer.has_ended)
        self.flush()

    def _write_text(self, answer: Answer) -> None:
        text, answer.unwritten = "".join(answer.unwritten), []
        if not answer.started and (text or (answer.has_ended and not answer.error)):
            answer.started = True
            if self._headings:
                text = ("\n" if self.ended else "") + _heading(answer.line) + text
        if answer.started:
            write(printable(text) + ("\n" if answer.has_ended else ""))
        if answer.error:
            answer.line.report(answer.error)
        elif answer.result and _logprobs(answer.result) and not self._hid_logprobs:
            self._hid_logprobs = True
            warn("log-probabilities are printed only with --json")


def _record(answer: Answer) -> dict[str, Any]:
    line, result = answer.line, answer.result
    if answer.error or result is None:
        return line.failure(str(answer.error))
    return {
        "id": line.id,
        "token_ids": result.token_ids,
        "text": result.text,
        "finish_reason": result.finish_reason,
        **_logprobs(result),
    }


def _logprobs(result: Result) -> dict[str, Any]:
    return {key: value for key in _LOGPROBS if (value := getattr(result, key)) is not None}


def _heading(line: Line) -> str:
    asked = line.fields.get("prompt") or line.fields.get("messages", [{}])[-1].get("content") or ""
    start = textwrap.shorten(str(asked)[:200], 80, placeholder=" ...")
    return one_line(f"[{line.id}] {start}".strip()) + "\n"
