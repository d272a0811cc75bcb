"""Ctrl-C in the middle of a step would leave the cache half written, so it waits for the end."""

from __future__ import annotations

import signal
import threading


class HeldInterrupt:
    """Within this, a first Ctrl-C sets `pressed` and is raised on leaving. A second does not wait.

    A program that has a handler of its own keeps it.
    """

    def __init__(self) -> None:
        self.pressed = False
        self._holds = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def __enter__(self) -> HeldInterrupt:
        if self._holds:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._holds:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.pressed and error_type is not KeyboardInterrupt:
            raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        if self.pressed:
            raise KeyboardInterrupt
        self.pressed = True
