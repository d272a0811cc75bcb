"""The child of a `LimitedProcess`. It answers each line of its input with one line."""

from __future__ import annotations

import json
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path

MAX_SECONDS = 2.0  # of CPU time for one request
MAX_BYTES = 512 * 2**20
MAX_ERROR_CHARACTERS = 1000

Answer = dict[str, str]  # a `text` or an `error`


def serve(answer_to: Callable[..., Answer]) -> None:
    """Answer until the input ends. Out of time, the process dies of `SIGPROF`."""
    in_use = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    inherited, hard = resource.getrlimit(resource.RLIMIT_AS)
    if inherited == resource.RLIM_INFINITY or inherited > in_use + MAX_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_BYTES, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # CPU time, so a pause does not count
        try:
            answer = answer_to(**json.loads(line))
        except MemoryError:
            answer = {"error": f"needs more than {MAX_BYTES >> 20} MiB of memory, the limit"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)
