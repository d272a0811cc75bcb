"""The environment variables that switch profiling on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hpu_runner import environment
from hpu_runner.errors import ConfigError

DEFAULT_LOG = "log/hpu_model_runner_profile.log"


@dataclass(frozen=True)
class Flags:
    """What to record, and where. The paths hold whatever the current folder becomes."""

    log: Path | None
    sync: bool
    ops: bool
    max_file_bytes: int
    older_files: int
    trace_steps: range | None
    trace_folder: Path

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> Flags:
        ops = environment.PROFILE_OPS.read(environ)
        sync = environment.PROFILE_SYNC.read(environ) or ops
        log = environment.PROFILE_LOG.read(environ) or (DEFAULT_LOG if sync else None)
        return cls(
            log=Path(log).expanduser() if log else None,
            sync=sync,
            ops=ops,
            max_file_bytes=(environment.PROFILE_MAX_MB.read(environ) or 128) * 10**6,
            older_files=environment.PROFILE_KEEP.read(environ) or 9,
            trace_steps=_traced_steps(environ) if environment.TRACE.read(environ) else None,
            trace_folder=Path(environment.TRACE_FOLDER.read(environ) or "profile").expanduser(),
        )


def _traced_steps(environ: Mapping[str, str]) -> range:
    start = environment.TRACE_START.read(environ) or 0
    end = environment.TRACE_END.read(environ) or 4
    if end <= start:
        raise ConfigError(f"PROFILE_END ({end}) must be greater than PROFILE_START ({start})")
    return range(start, end)
