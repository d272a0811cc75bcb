"""When the host and the card would do what they were asked, under one case of the figures.

Three things run side by side, as in the vendor's plugin: the host, the thread that takes launches
from its queue, and the card's streams. No clock of this machine is ever read.
"""

from __future__ import annotations

from array import array
from collections import defaultdict

from hpu_runner.ops.sim.prices import Values

_READS_KEPT = 1 << 16


class Timeline:
    """Times are in seconds. Streams and events are known by any number."""

    def __init__(self, figures: Values) -> None:
        self.figures = figures
        self.host = 0.0  # the host's clock
        self.waiting = 0.0  # how much of that it spent waiting
        self.compiling = 0.0  # and how much compiling
        self.busy = 0.0  # how long the card has worked, on launches and collectives
        self.reads = array("d")  # when the last downloads returned
        self._queue = 0.0  # when the launch thread has handed over all that it was given
        self._card = 0.0  # when the card is free: streams share its engines
        self._ends: defaultdict[int, float] = defaultdict(float)  # by stream or event
        self._call, self._hand_over = figures["call_seconds"], figures["queue_seconds"]

    @property
    def end(self) -> float:
        """When all that was asked so far is done."""
        return max([self.host, *self._ends.values()])

    def compile(self) -> None:
        self.host += self.figures["compile_seconds"]
        self.compiling += self.figures["compile_seconds"]

    def launch(self, stream: int, seconds: float) -> None:
        """Queue `seconds` of the card's work. The host goes on."""
        # A dry run spends its time here, and `max` would double it.
        host = self.host = self.host + self._call
        start = self._queue = (self._queue if self._queue > host else host) + self._hand_over
        start = start if start > self._card else self._card
        end = self._ends[stream]
        self._card = self._ends[stream] = (start if start > end else end) + seconds
        self.busy += seconds

    def stall_queue(self, stream: int) -> None:
        """The launch thread waits for `stream`, as it does before it enlarges the workspace."""
        self._queue = max(self._queue, self._ends[stream])

    def copy(self, stream: int, size: int) -> None:
        """Start an upload or a download, which leaves the card's engines free."""
        self.host += self._call
        self._drain_queue()
        seconds = self.figures["copy_seconds"] + size / self.figures["copy_bandwidth"]
        self._ends[stream] = max(self.host, self._ends[stream]) + seconds

    def download(self, stream: int, size: int) -> None:
        self.copy(stream, size)
        self.wait(stream)
        self.reads.append(self.host)
        if len(self.reads) == 2 * _READS_KEPT:
            del self.reads[:_READS_KEPT]

    def follow(self, later: int, earlier: int) -> None:
        """Make the stream `later` wait for the event `earlier`."""
        self._drain_queue()
        self._ends[later] = max(self._ends[later], self._ends[earlier])

    def record(self, event: int, stream: int) -> None:
        self._drain_queue()
        self._ends[event] = self._ends[stream]

    def wait(self, stream_or_event: int) -> None:
        self._wait_until(self._ends[stream_or_event])

    def wait_for_all(self) -> None:
        self._wait_until(self.end)

    def _wait_until(self, time: float) -> None:
        if time > self.host:
            self._skip_to(time + self.figures["wake_seconds"])

    def _drain_queue(self) -> None:
        self._skip_to(max(self.host, self._queue))

    def _skip_to(self, time: float) -> None:
        self.waiting += time - self.host
        self.host = time
