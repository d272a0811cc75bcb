"""Keeps Paddle's import from taking over SIGTERM, which it would report as a crash."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """If Paddle is imported within this, SIGTERM goes on doing what the program has set it to."""
    if "paddle" in sys.modules or threading.current_thread() is not threading.main_thread():
        yield
        return
    watcher = _Watcher()
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
        if "paddle.base.core" in sys.modules:
            _restore()


class _Watcher:
    """An import hook that finds nothing, and wraps the call that installs Paddle's handlers.

    Most of the import comes after that call, so its end would be too late to restore ours.
    """

    def __init__(self) -> None:
        self._done = False

    def find_spec(self, *_: object, **__: object) -> None:
        core: Any = sys.modules.get("paddle.base.core")
        if self._done or not (init_glog := getattr(core, "init_glog", None)):
            return
        self._done = True

        def init_and_restore(*arguments: object) -> None:
            init_glog(*arguments)
            _restore()
            core.init_glog = init_glog

        core.init_glog = init_and_restore


def _restore() -> None:
    """Python still has the handler on record, since Paddle's was set behind its back."""
    if (handler := signal.getsignal(signal.SIGTERM)) is not None:
        signal.signal(signal.SIGTERM, handler)
