"""One timed step, and its two stored forms: a JSON Lines record, and FastDeploy's messages."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Final, NamedTuple

from pydantic_core import to_json

from hpu_runner.profiling.facts import STAGES, StepFacts

VERSION: Final = 1
# Stands where FastDeploy's prefix names a source line, so that both logs have the same columns.
TEXT_MARK: Final = " hpu_runner[step:"


class OpTime(NamedTuple):
    """One call of an op: its measured time, and its calculated bytes and flops."""

    op: str
    layer: int | None
    ms: float
    bytes: int
    flops: int


@dataclass(frozen=True)
class Run:
    """What all the steps of one runner share."""

    pid: int
    rank: int
    world_size: int
    sync: bool
    limits: Mapping[str, int]
    model: str = ""
    backend: str = ""


@dataclass(slots=True)
class TimedStep:
    """All that was measured of one step."""

    number: int  # warmup and serving each count from 0
    warmup: bool
    began: float  # seconds since the epoch
    wall_ns: int  # the stages and the gaps between them, but for gaps in which another step ran
    overlapped: bool  # there was such a gap
    stage_ns: dict[str, int]
    facts: StepFacts
    device: Mapping[str, Mapping[str, int]] | None  # stage -> counter -> increase, if above 0
    ops: list[OpTime] | None


def to_ms(ns: int) -> float:
    return ns // 100 / 10_000


def json_line(step: TimedStep, run: Run) -> bytes:
    """Each line stands alone, so a file may be cut, filtered or joined to another."""
    facts = step.facts
    record: dict[str, object] = {
        "version": VERSION,
        "step": step.number,
        "time": int(step.began * 1e6) / 1e6,
        "kind": facts.kind,
        "wall_ms": to_ms(step.wall_ns),
        "stages_ms": {stage: to_ms(ns) for stage, ns in step.stage_ns.items()},
        "real": facts.real,
        "padded": facts.padded,
        "block_lists": facts.block_list_lengths[::2],
        "output_rows": (facts.output_rows, facts.padded_output_rows),
        "running": facts.running,
        "joined": facts.joined,
        "kv_blocks": (facts.kv_blocks_held, facts.kv_blocks_total),
        "new_shape": facts.new_shape,
        "warmup": step.warmup,
        "sync": run.sync,
        "overlapped": step.overlapped,
        "pid": run.pid,
        "rank": run.rank,
        "world_size": run.world_size,
        "limits": run.limits,
    }
    if run.backend:
        record |= {"model": run.model, "backend": run.backend}
    if facts.drafts:
        record["drafts"] = facts.drafts
    if step.device is not None:
        record["device"] = step.device
    if step.ops is not None:
        record["ops"] = step.ops
    return to_json(record, fallback=lambda number: number.item()) + b"\n"  # NumPy's scalars


@lru_cache(maxsize=1)
def _clock(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


def text_writer(pid: int) -> str:
    return f" {pid:<5}{TEXT_MARK}"


def text_lines(step: TimedStep, run: Run) -> str:
    second, millis = divmod(int(step.began * 1000), 1000)
    head = f"INFO     {_clock(second)},{millis:03}{text_writer(run.pid)}{step.number}]"
    prepare, model, rebuild, logits, sampler, post = [
        f"time(ms): {step.stage_ns[stage] / 1e6:.4f}" for stage in STAGES
    ]
    tokens = f"BT={step.facts.padded[0] + step.facts.padded[2]}"
    encoder_list, encoder_indices, decoder_list, decoder_indices = step.facts.block_list_lengths
    return (
        f"{head} _prepare_inputs {prepare}, {tokens}\n"
        f"{head} Model execution {model}, {tokens}, block_list_encoder_shape=[{encoder_list}], "
        f"block_indices_encoder_shape=[{encoder_indices}]\n"
        f"{head} Model execution {model}, {tokens}, block_list_decoder_shape=[{decoder_list}], "
        f"block_indices_decoder_shape=[{decoder_indices}]\n"
        f"{head} RebuildPadding execution {rebuild}, {tokens}\n"
        f"{head} ComputeLogits execution {logits}, {tokens}\n"
        f"{head} Sampler execution {sampler}, {tokens}\n"
        f"{head} PostProcessing execution {post}, {tokens}\n"
    )
