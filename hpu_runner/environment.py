"""Every environment variable that changes what the runner does, and how each is read.

These are for what cannot be a key of `RunnerConfig`: they work under any engine, or are needed
before there is a configuration, or carry the names that FastDeploy and Paddle gave them.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from hpu_runner.errors import ConfigError

_MOST_DIGITS = 12


@dataclass(frozen=True)
class Text:
    """A variable that is taken as it is. For every kind, an empty one counts as unset."""

    name: str

    def read(self, environ: Mapping[str, str] = os.environ) -> str | None:
        return environ.get(self.name) or None


@dataclass(frozen=True)
class Switch:
    """A variable that is 0 or 1, and off if unset."""

    name: str

    def read(self, environ: Mapping[str, str] = os.environ) -> bool:
        value = environ.get(self.name, "").strip()
        if value not in ("", "0", "1"):
            raise ConfigError(f"{self.name} must be 0 or 1, got {value!r}")
        return value == "1"


@dataclass(frozen=True)
class Number:
    """A variable that is a whole number."""

    name: str
    least: int = 1

    def read(self, environ: Mapping[str, str] = os.environ) -> int | None:
        if not (value := environ.get(self.name, "").strip()):
            return None
        if not value.isdecimal() or len(value) > _MOST_DIGITS or int(value) < self.least:
            raise ConfigError(
                f"{self.name} must be a whole number of at least {self.least} and at most "
                f"{_MOST_DIGITS} digits, got {value!r}"
            )
        return int(value)


# Back ends: docs/vllm.md and docs/cpu.md.
BACKEND = Text("HPU_RUNNER_BACKEND")
CPU_ISA = Text("HPU_RUNNER_CPU_ISA")

# How `calibrate` tells its ranks to measure: the folder in which each leaves its maxima.
MEASURE_INTO = Text("HPU_RUNNER_MEASURE_INTO")

# The simulated card: docs/simulator.md.
SIM_FIGURES = Text("HPU_RUNNER_SIM_FIGURES")
SIM_MEMORY_MB = Number("HPU_RUNNER_SIM_MEMORY_MB")
SIM_MODULES = Text("HPU_RUNNER_SIM_MODULES")
SIM_PROCESS_GROUP = Switch("HPU_RUNNER_SIM_PROCESS_GROUP")

# FastDeploy's, for the bucket plan and its warmup: docs/gaudi.md.
WARMUP = Text("HPU_WARMUP_BUCKET")  # only "0" skips it
WARMUP_MODEL_LEN = Number("HPU_WARMUP_MODEL_LEN")
WARMUP_PREFILL_ROWS = Number("MAX_PREFILL_NUM")
TOKEN_STEP = Number("SEQUENCE_STEP_PREFILL")
CONTEXT_STEP = Number("CONTEXT_BLOCK_STEP_PREFILL")
ROW_STEP = Number("BATCH_STEP_DECODE")
BLOCK_STEP = Number("BLOCK_STEP_DECODE")

# Profiling: docs/profiling.md.
PROFILE_LOG = Text("HPU_PROFILE_LOG")
PROFILE_MAX_MB = Number("HPU_PROFILE_MAX_MB")
PROFILE_KEEP = Number("HPU_PROFILE_KEEP")
PROFILE_OPS = Switch("HPU_PROFILE_OPS")
PROFILE_SYNC = Switch("HPU_PERF_BREAKDOWN_SYNC_MODE")
TRACE = Switch("HABANA_PROFILE")
TRACE_START = Number("PROFILE_START", least=0)
TRACE_END = Number("PROFILE_END")
TRACE_FOLDER = Text("HPU_PROFILE_TRACE_DIR")

# Set by `paddle.distributed.launch`: docs/parallel.md.
LAUNCHED_RANK = Number("PADDLE_TRAINER_ID", least=0)
LAUNCHED_RANKS = Number("PADDLE_TRAINERS_NUM", least=0)


def launched_rank() -> int | None:
    """This process's rank, if a launcher such as `paddle.distributed.launch` started it."""
    return LAUNCHED_RANK.read() if (LAUNCHED_RANKS.read() or 1) > 1 else None
