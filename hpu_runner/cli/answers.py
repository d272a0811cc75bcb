"""Writes the answers of `generate`: to standard output in input order, or to a file as they end."""

from __future__ import annotations

import textwrap
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hpu_runner.cli.answer_file import AnswerFile, Key, key_of
from hpu_runner.cli.jsonl import Line
from hpu_runner.cli.openai_batch import responses
from hpu_runner.cli.output import one_line, printable, warn, write, write_json
from hpu_runner.cli.records import logprob_fields, result_fields

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine
    from hpu_runner.engine.results import Delta, Result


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
        result = delta.result
        if result and result.choices:
            numbered = enumerate(map(_text, result.choices), 1)
            self.unwritten.append("\n".join(f"({number}) {text}" for number, text in numbered))
        elif delta.text is not None:
            self.unwritten.append(delta.text)
        elif result:
            self.unwritten.append(_text(result))
        if result:
            self.result, self.error = result, result.error


class AnswerWriter(ABC):
    """Counts the answers that are out. A subclass decides when and where each is written."""

    def __init__(self, engine: Engine, on_end: Callable[[], object]) -> None:
        self.ended = self.failed = 0
        self._engine, self._on_end = engine, on_end

    @abstractmethod
    def is_idle(self) -> bool:
        """Whether every expected answer is out."""

    @abstractmethod
    def expect(self, line: Line) -> Answer | None:
        """The line's answer to be, or None if the line should not run."""

    @abstractmethod
    def update(self, answer: Answer) -> None:
        """Write what this answer's news allow."""

    @abstractmethod
    def close(self) -> None: ...

    def _count(self, *, failed: bool) -> None:
        self.ended += 1
        self.failed += failed
        self._on_end()

    def _record(self, answer: Answer) -> dict[str, Any]:
        line, result = answer.line, answer.result
        if answer.error or result is None:
            failure = responses.failure if line.is_openai else Line.failure
            return failure(line, str(answer.error))
        if line.is_openai:
            config, asked = self._engine.config, line.fields["body"].get("model")
            model = asked if asked in list(config.lora_modules) else config.model
            return responses.success(line, result, model, self._engine._intake.token_bytes)
        return line.record(result_fields(result))


class InOrder(AnswerWriter):
    """Each answer goes to standard output as soon as those before it are out."""

    def __init__(
        self, engine: Engine, on_end: Callable[[], object], *, as_json: bool, headings: bool
    ) -> None:
        super().__init__(engine, on_end)
        self._as_json, self._headings = as_json, headings
        self._queue: deque[Answer] = deque()
        self._hid_logprobs = False

    def is_idle(self) -> bool:
        return not self._queue

    def expect(self, line: Line) -> Answer:
        self._queue.append(Answer(line))
        return self._queue[-1]

    def update(self, answer: Answer) -> None:
        self._flush()

    def close(self) -> None:
        """For a run that is cut short: write the finished answers that wait behind unfinished."""
        if self._queue and self._queue[0].started and not self._queue[0].has_ended:
            write("\n")
        self._queue = deque(answer for answer in self._queue if answer.has_ended)
        self._flush()

    def _flush(self) -> None:
        while self._queue:
            answer = self._queue[0]
            as_json = self._as_json or answer.line.is_openai
            if not as_json:
                self._write_text(answer)
            if not answer.has_ended:
                return
            self._queue.popleft()
            if as_json:
                write_json(self._record(answer))
            self._count(failed=answer.error is not None)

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
        elif answer.result and logprob_fields(answer.result) and not self._hid_logprobs:
            self._hid_logprobs = True
            warn("log-probabilities are printed only with --json")


class AsTheyEnd(AnswerWriter):
    """Writes each answer to the file at once. Its counts include the file's earlier answers."""

    def __init__(self, engine: Engine, on_end: Callable[[], object], file: AnswerFile) -> None:
        super().__init__(engine, on_end)
        self._file, self._running = file, 0
        self._seen: set[Key] = set()

    def is_idle(self) -> bool:
        return not self._running

    def expect(self, line: Line) -> Answer | None:
        key = key_of(line)
        if key in self._seen:
            line.report("an earlier line has this id, and the output could not tell them apart")
            self._count(failed=True)
            return None
        self._seen.add(key)
        if key in self._file.failed_before:
            self._count(failed=self._file.failed_before[key])
            return None
        self._running += 1
        return Answer(line)

    def update(self, answer: Answer) -> None:
        if answer.has_ended:
            self._file.append(answer.line, self._record(answer))
            self._running -= 1
            self._count(failed=answer.error is not None)

    def close(self) -> None:
        """Nothing is held back."""

    def warn_of_strangers(self) -> None:
        """After the whole input: answers to other requests hint that it is not the job's."""
        if count := sum(key[0] == "id" for key in self._file.failed_before.keys() - self._seen):
            warn(f"{self._file.path} also has {count} answers whose ids are not in the input")


def _text(result: Result) -> str:
    return " ".join(map(str, result.token_ids)) if result.text is None else result.text


def _heading(line: Line) -> str:
    asked = line.fields.get("prompt") or line.fields.get("messages", [{}])[-1].get("content") or ""
    start = textwrap.shorten(str(asked)[:200], 80, placeholder=" ...")
    return one_line(f"[{line.id}] {start}".strip()) + "\n"
