"""Signals that stop a run: they wait while work must stay whole, and they are never lost."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_ECHO_SECONDS = 2  # `timeout` and others send one SIGTERM to a process and one to its group


class Stopper:
    """A signal handler that raises `KeyboardInterrupt`, at once or at the end of a `held` block.

    It raises once, so that the clean-up is not cut short. Only a signal that is repeated in earnest
    waits for nothing.
    """

    def __init__(self) -> None:
        self.signal: int | None = None  # the first that came
        self.holding = False
        self.due = False  # a signal came, and is yet to be raised
        self._came_at = 0.0

    def __call__(self, number: int, _: object) -> None:
        if self.signal is None:
            self.signal, self.due, self._came_at = number, True, time.monotonic()
        elif number == signal.SIGINT or time.monotonic() - self._came_at > _ECHO_SECONDS:
            self.due = True
            self.raise_if_due()
        if not self.holding:
            self.raise_if_due()

    def raise_if_due(self) -> None:
        if self.due:
            self.due = False
            raise _Witness(self).attached_to(KeyboardInterrupt())


class _Witness:
    """Lives as long as a `Stopper`'s exception, and has it raised again if it dies on the way up.

    Python drops whatever a finalizer raises, and so does a library's bare `except`.
    """

    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper

    def attached_to(self, error: KeyboardInterrupt) -> KeyboardInterrupt:
        vars(error)["_witness"] = self
        return error

    def __del__(self) -> None:
        if self._stopper is _stopper:
            self._stopper.due = True
            # From a thread, which gets its turn only when this one has moved on.
            _thread.start_new_thread(_send_again, (self._stopper,))


def _send_again(stopper: Stopper) -> None:
    if stopper is _stopper and stopper.signal and stopper.due and not stopper.holding:
        _thread.interrupt_main(signal.Signals(stopper.signal))


_stopper: Stopper | None = None  # the main thread's, while it has one


@contextmanager
def stopping_on(*numbers: int) -> Iterator[Stopper]:
    """Handle these signals with a `Stopper`. One that is ignored, as under nohup, stays so."""
    global _stopper
    stopper, outer, report = Stopper(), _stopper, sys.unraisablehook
    if not _in_main_thread():
        yield stopper
        return

    def on_unraisable(details: Any) -> None:
        if details.exc_type is not KeyboardInterrupt or stopper.signal is None:
            report(details)

    before = {number: signal.getsignal(number) for number in numbers}
    before = {number: old for number, old in before.items() if old not in (signal.SIG_IGN, None)}
    try:
        _stopper, sys.unraisablehook = stopper, on_unraisable
        for number in before:
            signal.signal(number, stopper)
        yield stopper
    finally:
        stopper.holding = True
        for number, old in before.items():
            signal.signal(number, old)
        _stopper, sys.unraisablehook = outer, report
        stopper.raise_if_due()


def catching_ctrl_c() -> AbstractContextManager[object]:
    """A `Stopper` for Ctrl-C, unless there is one, or the program has a handler of its own."""
    if _stopper is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        return stopping_on(signal.SIGINT)
    return nullcontext()


@contextmanager
def held() -> Iterator[None]:
    """Work that must stay whole. A signal waits for its end, or for an `interruptible` within."""
    with catching_ctrl_c(), _holding(True):
        yield


def interruptible() -> AbstractContextManager[None]:
    """A place within `held` where stopping loses nothing."""
    return _holding(False)


def is_due() -> bool:
    """Whether a signal is waiting for this thread's `held` block to end."""
    return _stopper is not None and _stopper.due and _in_main_thread()


@contextmanager
def _holding(holding: bool) -> Iterator[None]:
    stopper = _stopper
    if stopper is None or not _in_main_thread():
        yield
        return
    outer, stopper.holding = stopper.holding, holding
    try:
        if not holding:
            stopper.raise_if_due()
        yield
    finally:
        stopper.holding = outer
        if not outer:
            stopper.raise_if_due()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
