"""The environment variables that switch profiling on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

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
        """An empty variable counts as unset."""
        ops = _switch(environ, "HPU_PROFILE_OPS")
        sync = _switch(environ, "HPU_PERF_BREAKDOWN_SYNC_MODE") or ops
        log = environ.get("HPU_PROFILE_LOG") or (DEFAULT_LOG if sync else None)
        traces = environ.get("HPU_PROFILE_TRACE_DIR") or "profile"
        return cls(
            log=Path(log).expanduser().absolute() if log else None,
            sync=sync,
            ops=ops,
            max_file_bytes=_number(environ, "HPU_PROFILE_MAX_MB", default=128, least=1) * 10**6,
            older_files=_number(environ, "HPU_PROFILE_KEEP", default=9, least=1),
            trace_steps=_traced_steps(environ) if _switch(environ, "HABANA_PROFILE") else None,
            trace_folder=Path(traces).expanduser().absolute(),
        )


def _switch(environ: Mapping[str, str], name: str) -> bool:
    value = environ.get(name, "").strip()
    if value not in ("", "0", "1"):
        raise ConfigError(f"{name} must be 0 or 1, got {value!r}")
    return value == "1"


def _number(environ: Mapping[str, str], name: str, *, default: int, least: int) -> int:
    value = environ.get(name, "").strip() or str(default)
    if not value.isdecimal() or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def _traced_steps(environ: Mapping[str, str]) -> range:
    start = _number(environ, "PROFILE_START", default=0, least=0)
    end = _number(environ, "PROFILE_END", default=4, least=1)
    if end <= start:
        raise ConfigError(f"PROFILE_END ({end}) must be greater than PROFILE_START ({start})")
    return range(start, end)
