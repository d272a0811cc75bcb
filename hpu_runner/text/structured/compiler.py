"""Compiles definitions in the background, while the engine goes on with its steps."""

from __future__ import annotations

import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from hpu_runner.errors import RequestError
from hpu_runner.text.limited_process import LimitedProcess
from hpu_runner.text.structured.constraint import explain
from hpu_runner.text.structured.definition import Definition
from hpu_runner.text.structured.spellings import token_spellings
from hpu_runner.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_AT_ONCE = 4
MAX_KEPT = 32


class Compiler:
    """Starts no thread or process, and imports no library, before its first definition."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: LLTokenizer | None = None
        self._names: list[str] = []
        self._idle: deque[LimitedProcess] = deque()
        self._start_afresh()

    def compile(self, definition: Definition) -> Future[LLMatcher]:
        """The matcher is shared: copy it. A definition's fault is the future's `RequestError`."""
        if os.getpid() != self._pid:  # a fork has none of its parent's threads
            self._start_afresh()
        future = self._kept.pop(definition, None)
        if future is None or (future.done() and future.exception()):
            future = self._threads.submit(self._compile, definition)
        self._kept[definition] = future
        if len(self._kept) > MAX_KEPT:
            del self._kept[next(iter(self._kept))]
        return future

    def translate(self, definition: Definition) -> str:
        """The first half of `compile`, in this thread: a grammar that compiles within limits."""
        self._load_vocabulary()
        with self._lock:
            trial = self._idle.pop() if self._idle else LimitedProcess(f"{__package__}.trial")
        try:
            request = {"definition": definition, "names": self._names}
            return trial.ask(definition.kind, request | {"vocab_size": self._vocab_size})
        finally:
            self._idle.append(trial)

    def matcher(self, grammar: str, subject: str) -> LLMatcher:
        """The second half. It has no limits, so `grammar` must come from a `translate`."""
        from hpu_runner.text.structured.library import make_matcher

        matcher = make_matcher(self._load_vocabulary(), grammar)
        if matcher.is_error():
            raise RequestError(f"{subject} cannot be compiled: {explain(matcher)}")
        return matcher

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().close()

    def _start_afresh(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._threads = ThreadPoolExecutor(MAX_AT_ONCE, "hpu-runner-grammar")
        self._kept: dict[Definition, Future[LLMatcher]] = {}  # the last used is the last

    def _compile(self, definition: Definition) -> LLMatcher:
        return self.matcher(self.translate(definition), definition.kind)

    def _load_vocabulary(self) -> LLTokenizer:
        from hpu_runner.text.structured.library import make_vocabulary

        with self._lock:
            if self._vocabulary is None:
                spellings = token_spellings(self._tokenizer, self._vocab_size)
                self._names = [name for name in spellings if isinstance(name, str)]
                self._vocabulary = make_vocabulary(spellings)
            return self._vocabulary
