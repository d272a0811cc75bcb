"""A range of steps, traced by Paddle's profiler into a file that Perfetto opens."""

from __future__ import annotations

import json
import logging
import math
import os
import re
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpu_runner.errors import ConfigError

if TYPE_CHECKING:
    from paddle.profiler import Profiler

_GAUDI = "intel_hpu"
_LENGTH = re.compile(r"\[[\d.]+ [num]?s\]$")
_log = logging.getLogger(__name__)


class Trace:
    """The trace of one runner's `steps`, written when the last of them ends."""

    def __init__(self, steps: range, folder: Path, rank: int) -> None:
        self.steps = steps
        stamp = time.strftime("%Y%m%d_%H%M%S")
        self._folder, self._name = folder, f"rank{rank}_{stamp}_pid{os.getpid()}"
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
            self._start()
        return not self._over

    def named_range(self, name: str) -> AbstractContextManager[Any]:
        from paddle.profiler import RecordEvent

        return RecordEvent(name)

    def _start(self) -> None:
        from paddle.device import get_all_custom_device_type
        from paddle.profiler import Profiler, ProfilerTarget

        # Paddle fails, for the rest of the process, on a plugin that has no tracer of its own.
        has_gaudi = _GAUDI in (get_all_custom_device_type() or ())
        profiler = Profiler(
            targets=[ProfilerTarget.CPU, *[ProfilerTarget.CUSTOM_DEVICE] * has_gaudi],
            custom_device_types=[_GAUDI] * has_gaudi,
            on_trace_ready=lambda _: None,  # the default writes a copy to ./profiler_log
        )
        if profiler.profiler is None:
            _log.warning("No trace: Paddle's profiler is already in use in this process")
            self._over = True
            return
        profiler.start()
        self._profiler = profiler

    def stop(self) -> None:
        """Write what was traced. A second call does nothing."""
        if self._over:
            return
        self._over = True
        if self._profiler is None:
            _log.warning("No trace: the run ended before PROFILE_START=%d", self.steps.start)
            return
        profiler, self._profiler = self._profiler, None  # Paddle allows one at a time
        profiler.stop()
        try:
            path = self._new_file()  # Paddle would not say why it cannot write
            profiler.export(str(path), "json")
            trace = json.loads(path.read_bytes())
            path.write_text(json.dumps(for_perfetto(trace)), encoding="utf-8")
        except (OSError, ValueError) as error:
            where = self._folder / self._name
            _log.warning("The trace %s is missing or incomplete: %s", where, error)

    def _new_file(self) -> Path:
        """Runners that one process made in the same second get _2, _3 and so on."""
        name, copy = self._name, 1
        while True:
            path = self._folder / f"{name}.paddle_trace.json"
            with suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path
            copy += 1
            name = f"{self._name}_{copy}"


def for_perfetto(trace: dict[str, Any]) -> dict[str, Any]:
    """Paddle's trace, mended.

    Paddle rounds an event's start and not its length, so that neighbours overlap and Perfetto drops
    them. It also puts the length in each name, which keeps like events from being added up, and
    ends with an empty event.
    """
    events = [event for event in trace["traceEvents"] if event]
    origin = None
    for event in events:
        if event.get("ph") != "X":
            continue
        event["name"] = _LENGTH.sub("", event["name"])
        event.pop("cname", None)  # one colour for nearly all; without it, one for each name
        times = [event.get("args", {}).pop(key, "") for key in ("start_time", "end_time")]
        if all(text.endswith(" us") for text in times):
            start, end = (math.floor(float(text.removesuffix(" us"))) for text in times)
            origin = event["ts"] - start if origin is None else origin
            event["ts"], event["dur"] = origin + start, end - start
    return {"displayTimeUnit": "ms", "traceEvents": events}
