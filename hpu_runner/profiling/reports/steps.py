"""A profile in memory: a column for each fact, so that a million steps stay small."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpu_runner.profiling import facts
from hpu_runner.profiling.facts import Joined

Array: TypeAlias = NDArray[Any]

# "unknown": the step's lines in a text log do not give its shapes.
KINDS: Final = ("prefill", "decode", "mixed", "idle", "unknown")
PREFILL, DECODE, MIXED, IDLE, UNKNOWN = range(len(KINDS))

# FastDeploy's own runner logs these stages too, and its timers nest.
POST_PROCESS_HPU: Final = "PostProcessHpu"
UPDATE_INPUTS: Final = "post_process_hpu::update_inputs_v3"
SAVE_OUTPUT: Final = "post_process_hpu::save_output"
STEP_PADDLE: Final = "StepPaddle"
_FASTDEPLOY_PARENTS: Final = {
    facts.REBUILD_PADDING: facts.POST_PROCESS,
    facts.COMPUTE_LOGITS: facts.POST_PROCESS,
    facts.SAMPLER: facts.POST_PROCESS,
    POST_PROCESS_HPU: facts.POST_PROCESS,
    UPDATE_INPUTS: POST_PROCESS_HPU,
    SAVE_OUTPUT: POST_PROCESS_HPU,
}


@dataclass
class Details:
    """What records tell and a text log does not. N: serving steps."""

    number: Array  # [N]
    began: Array  # [N] seconds
    rank: Array  # [N]
    wall_ms: Array  # [N]
    real: Array  # [N, 4] as `facts.Sizes`
    padded: Array  # [N, 4]
    output_rows: Array  # [N] real rows of logits
    running: Array  # [N] requests that hold a slot
    decoding: Array  # [N] requests that ran a generated token
    drafted: Array  # [N] drafts, which `real` counts too
    accepted: Array  # [N] of those
    kv_share: Array  # [N] blocks held, of those that exist
    kv_total: Array  # [N] blocks that exist
    sync: Array  # [N]
    count_ids: Array  # [N] index into `counts`
    counts: list[dict[tuple[str, str], int]]  # (stage, counter) -> increase; empty if none counted
    limit_ids: Array  # [N] index into `limits`
    limits: list[dict[str, int]]  # each distinct set
    # Older records lack these.
    models: list[str]
    backends: list[str]
    joined: Joined | None  # in all
    world_size: int  # the largest
    # (kind, op, layer) -> [calls, ms, bytes, flops]
    ops: dict[tuple[str, str, int | None], list[float]]

    def limit(self, key: str) -> Array:
        """[N] one of the limits, as each step had it."""
        return np.take([limits[key] for limits in self.limits], self.limit_ids)

    def counted(self, stage: str, counter: str) -> Array:
        """[N] by how much a device counter rose in this stage."""
        return np.take([count.get((stage, counter), 0) for count in self.counts], self.count_ids)


@dataclass
class Steps:
    """The serving steps of a profile, each process's in order. N: steps."""

    pid: Array  # [N]
    kind: Array  # [N] index into KINDS
    # [N, 5] as run: encoder tokens and block list, decoder rows and block list, output rows
    shape: Array
    new_shape: Array  # [N]
    stage_ms: dict[str, Array]  # [N] each, as logged; NaN where a line is missing
    warmup_steps: int
    warmup_ms: float
    details: Details | None = None
    files: list[Path] = field(default_factory=list)
    skipped_lines: int = 0

    def __len__(self) -> int:
        return len(self.kind)

    @property
    def parents(self) -> dict[str, str]:
        """For each stage that is timed within another, that other."""
        if POST_PROCESS_HPU not in self.stage_ms:
            return {}
        return {s: p for s, p in _FASTDEPLOY_PARENTS.items() if {s, p} <= self.stage_ms.keys()}

    @property
    def sync_mode(self) -> bool | None:
        """Whether sync mode was on for every step. A text log does not say."""
        return bool(self.details.sync.all()) if self.details else None

    @property
    def backend(self) -> str | None:
        """The back end, if the records tell it and all have the same."""
        names = self.details.backends if self.details else []
        return names[0] if len(names) == 1 else None

    @property
    def simulated(self) -> bool:
        """Whether the times are the simulator's own, and so say nothing of a card."""
        return bool(self.details and "sim" in self.details.backends)

    @property
    def on_host(self) -> bool:
        """Whether the back end works in line and compiles nothing."""
        return self.backend in ("cpu", "reference")

    @property
    def stage_times_hold(self) -> bool:
        """Whether each stage's time includes the device's work for it."""
        return bool(self.sync_mode) or self.on_host

    def own_ms(self, stage: str) -> Array:
        """[N] a stage's time, less that of the stages within it."""
        own: Array = np.nan_to_num(self.stage_ms[stage])
        for child, parent in self.parents.items():
            if parent == stage:
                nests = ~np.isnan(self.stage_ms[POST_PROCESS_HPU])
                own -= np.nan_to_num(self.stage_ms[child]) * nests
        return own.clip(min=0)

    @cached_property
    def step_ms(self) -> Array:
        """[N] the sum of the stages."""
        return sum(map(self.own_ms, self.stage_ms), np.zeros(len(self)))

    @cached_property
    def usual_ms(self) -> Array:
        """[N] the median step of the same shape, new ones aside; NaN if there is no other."""
        shapes, ids = group_rows(self.shape)
        known = ~self.new_shape
        return group_medians(self.step_ms[known], ids[known], len(shapes))[ids]

    def kinds(self) -> dict[str, Array]:
        """A mask for each kind of step that occurs."""
        masks = {name: self.kind == code for code, name in enumerate(KINDS)}
        return {name: mask for name, mask in masks.items() if mask.any()}


class Columns:
    """Arrays that grow in place. Joining a list of chunks would hold everything twice."""

    def __init__(self) -> None:
        self._bytes: dict[str, bytearray] = {}
        self._empty: dict[str, Array] = {}

    def __bool__(self) -> bool:
        return any(self._bytes.values())

    def extend(self, chunks: dict[str, Array]) -> None:
        for name, chunk in chunks.items():
            self._empty.setdefault(name, chunk[:0].copy())
            self._bytes.setdefault(name, bytearray()).extend(chunk.tobytes())

    def pop(self, name: str) -> Array:
        like = self._empty[name]
        return np.frombuffer(self._bytes.pop(name), like.dtype).reshape(-1, *like.shape[1:])


def group_rows(rows: Array) -> tuple[Array, Array]:
    """[N, C] -> the distinct rows, sorted, and [N] which each is. `np.unique` is far slower."""
    order = np.lexsort(rows.T[::-1])
    ordered = rows[order]
    first = np.ones(len(rows), bool)
    first[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    ids = np.empty(len(rows), np.int32)
    ids[order] = first.cumsum() - 1
    return ordered[first], ids


def group_medians(values: Array, ids: Array, groups: int) -> Array:
    """[groups] the lower median of each; NaN for an empty one."""
    sizes = np.bincount(ids, minlength=groups)
    middles = (sizes.cumsum() - sizes + (sizes - 1) // 2)[sizes > 0]
    medians = np.full(groups, np.nan)
    medians[sizes > 0] = values[np.lexsort((values, ids))[middles]]
    return medians
