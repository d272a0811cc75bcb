"""Keeps a program's signals working through Paddle's import.

Paddle takes over SIGTERM, and reports it as a crash. And when a handler raises while Paddle's
extension loads, Paddle says that its installation is broken.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_CORE = "paddle.base.core"  # the module that loads the extension


@contextmanager
def keeping_signals() -> Iterator[None]:
    """If Paddle is imported within this, signals go on doing what the program has set them to."""
    if "paddle" in sys.modules or any(isinstance(each, _Watcher) for each in sys.meta_path):
        yield
        return
    watcher = _Watcher()
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
        watcher.restore()


class _Watcher:
    """An import hook that finds nothing. It puts signals off from when the extension begins to
    load until Paddle has installed its handlers. Most of the import comes after that.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}  # the program's, while they are put off
        self._missed: list[int] = []
        self._wrapped = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if self._wrapped or threading.current_thread() is not threading.main_thread():
            return
        if name == _CORE and not self._handlers:
            self._put_off()
        core: Any = sys.modules.get(_CORE)
        if init_glog := getattr(core, "init_glog", None):

            def init_and_restore(*arguments: object) -> None:
                core.init_glog = init_glog
                init_glog(*arguments)
                self.restore()

            core.init_glog, self._wrapped = init_and_restore, True

    def restore(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while self._missed:
            signal.raise_signal(self._missed.pop(0))

    def _put_off(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (handler := signal.getsignal(number)) is not None:
                self._handlers[number] = handler
                signal.signal(number, lambda missed, _: self._missed.append(missed))
