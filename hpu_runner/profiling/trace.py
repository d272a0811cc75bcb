"""A window of steps, traced by Paddle's profiler into a file that Perfetto opens."""

from __future__ import annotations

import logging
import os
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_runner.errors import ConfigError

if TYPE_CHECKING:
    from paddle.profiler import Profiler

_log = logging.getLogger(__name__)


class TraceWindow:
    def __init__(self, steps: range, folder: Path, rank: int) -> None:
        self.steps = steps
        stamp = time.strftime("%Y%m%d_%H%M%S")
        self._path = folder.absolute() / f"rank{rank}_{stamp}_pid{os.getpid()}.paddle_trace.json"
        self._profiler: Profiler | None = None
        self._over = False
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot write the trace (HPU_PROFILE_TRACE_DIR): {error}") from None

    def covers(self, step: int) -> bool:
        """Whether this step, which is about to begin, is traced. The first one starts Paddle's."""
        if self._over or step not in self.steps:
            return False
        if self._profiler is None:
            from paddle.profiler import Profiler, ProfilerTarget

            self._profiler = Profiler(
                targets=[ProfilerTarget.CPU, ProfilerTarget.CUSTOM_DEVICE],
                on_trace_ready=lambda _: None,  # the default writes a copy to ./profiler_log
            )
            self._profiler.start()
        return True

    def named_range(self, name: str) -> AbstractContextManager[Any]:
        from paddle.profiler import RecordEvent

        return RecordEvent(name)

    def stop(self) -> None:
        """Write what was traced. A second call does nothing."""
        if self._over:
            return
        self._over = True
        if self._profiler is None:
            _log.warning("No trace: the run ended before PROFILE_START=%d", self.steps.start)
            return
        self._profiler.stop()
        self._profiler.export(str(self._path), "json")
