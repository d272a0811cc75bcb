"""Reads the JSON Lines records that `record.json_line` writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from operator import itemgetter
from typing import Annotated, Final, Literal

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import NotRequired, TypedDict

from hpu_runner.errors import ConfigError
from hpu_runner.profiling.facts import STAGES, Joined
from hpu_runner.profiling.record import VERSION
from hpu_runner.profiling.reports.steps import KINDS, Array, Columns, Details, Steps

RECORD_MARK: Final = '"stages_ms"'

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Amount = Annotated[float, Field(ge=0, lt=1e30)]


class _Stages(TypedDict):
    """A record's `stages_ms`."""

    _prepare_inputs: _Amount
    Model: _Amount
    RebuildPadding: _Amount
    ComputeLogits: _Amount
    Sampler: _Amount
    PostProcessing: _Amount


class _Limits(TypedDict):
    """A record's `limits`."""

    max_model_len: Annotated[_Count, Field(gt=0)]
    max_num_seqs: Annotated[_Count, Field(gt=0)]
    max_num_batched_tokens: Annotated[_Count, Field(gt=0)]
    block_size: Annotated[_Count, Field(gt=0)]


class _Record(TypedDict):
    """The keys that reports use. Others are ignored, so adding one needs no new version."""

    version: Literal[1]
    step: Annotated[int, Field(ge=0, lt=2**53)]
    time: _Amount
    kind: Literal["prefill", "decode", "mixed", "idle"]
    wall_ms: _Amount
    stages_ms: _Stages
    real: tuple[_Count, _Count, _Count, _Count]
    padded: tuple[_Count, _Count, _Count, _Count]
    block_lists: tuple[_Count, _Count]
    output_rows: tuple[_Count, _Count]
    kv_blocks: tuple[_Count, _Count]
    new_shape: bool
    warmup: bool
    sync: bool
    pid: _Count
    rank: _Count
    world_size: _Count
    limits: _Limits
    running: NotRequired[_Count]
    joined: NotRequired[tuple[_Count, _Count, _Count]]
    drafts: NotRequired[tuple[_Count, _Count, _Count]]
    model: NotRequired[str]
    backend: NotRequired[str]
    device: NotRequired[dict[str, dict[str, Annotated[int, Field(ge=0, lt=2**53)]]]]
    ops: NotRequired[list[tuple[str, _Count | None, _Amount, _Amount, _Amount]]]


_SCALARS: Final = {
    "step": np.int64,
    "time": np.float64,
    "wall_ms": np.float32,
    "new_shape": np.bool_,
    "sync": np.bool_,
    "pid": np.int32,
    "rank": np.int32,
}


class RecordReader:
    """Gathers records, a chunk at a time, into `Steps`."""

    def __init__(self) -> None:
        self._parse = TypeAdapter(_Record).validator.validate_json
        self._columns = Columns()
        self._count_ids: dict[tuple[tuple[tuple[str, str], int], ...], int] = {}
        self._counting = False
        self._world_size = 1
        self._limits: list[_Limits] = []
        self._models: set[str] = set()
        self._backends: set[str] = set()
        self._joined: Array | None = None
        self._ops: dict[tuple[str, str, int | None], list[float]] = defaultdict(lambda: [0] * 4)
        self._warmup_steps = 0
        self._warmup_ms = 0.0

    def read(self, chunk: str, pids: Container[int] | None = None) -> int:
        """Take in these lines, or those of some processes. Returns how many were no records."""
        skipped, serving = 0, []
        for line in filter(str.strip, chunk.split("\n")):
            try:
                record: _Record = self._parse(line)
            except ValidationError as error:
                _refuse_newer(line, error)
                skipped += 1
                continue
            if pids is not None and record["pid"] not in pids:
                continue
            if record["warmup"]:
                self._warmup_steps += 1
                self._warmup_ms += record["wall_ms"]
            else:
                serving.append(record)
        if serving:
            self._add(serving)
        return skipped

    def _add(self, records: list[_Record]) -> None:
        sizes = np.array(
            [
                r["real"] + r["padded"] + r["block_lists"] + r["output_rows"] + r["kv_blocks"]
                for r in records
            ],
            np.int32,
        )
        stage_ms = np.array([*map(itemgetter(*STAGES), (r["stages_ms"] for r in records))])
        drafts = np.array([r.get("drafts", (r["real"][2], 0, 0)) for r in records], np.int32)
        columns: dict[str, Array] = {
            key: np.fromiter(map(itemgetter(key), records), dtype, len(records))
            for key, dtype in _SCALARS.items()
        }
        self._columns.extend(
            {
                **columns,
                **dict(zip(STAGES, stage_ms.T, strict=True)),
                "kind": np.array([KINDS.index(r["kind"]) for r in records], np.uint8),
                "real": sizes[:, :4],
                "padded": sizes[:, 4:8],
                "shape": sizes[:, [4, 8, 6, 9, 11]],
                "kv_share": (sizes[:, 12] / np.maximum(sizes[:, 13], 1)).astype(np.float32),
                "kv_total": sizes[:, 13],
                "output_rows": sizes[:, 10],
                "running": np.array([r.get("running", 0) for r in records], np.int32),
                **dict(zip(("decoding", "drafted", "accepted"), drafts.T, strict=True)),
                "limit_ids": np.array([self._limit_id(r) for r in records], np.int32),
                "count_ids": np.array([self._count_id(r) for r in records], np.int32),
            }
        )
        self._world_size = max(self._world_size, *map(itemgetter("world_size"), records))
        self._models |= {r["model"] for r in records if "model" in r}
        # Before records named their back end, only the simulator's had counters.
        self._backends |= {
            r.get("backend", "sim") for r in records if "backend" in r or "device" in r
        }
        if joined := [r["joined"] for r in records if "joined" in r]:
            self._joined = np.sum(joined, axis=0) + (0 if self._joined is None else self._joined)
        for record in records:
            for op, layer, *amounts in record.get("ops", ()):
                totals = self._ops[record["kind"], op, layer]
                for index, amount in enumerate((1, *amounts)):
                    totals[index] += amount

    def _limit_id(self, record: _Record) -> int:
        if record["limits"] not in self._limits:
            self._limits.append(record["limits"])
        return self._limits.index(record["limits"])

    def _count_id(self, record: _Record) -> int:
        """The index of a step's set of counts. There are few, so each is kept once."""
        self._counting |= "device" in record
        counts = tuple(
            ((stage, counter), increase)
            for stage, counters in record.get("device", {}).items()
            for counter, increase in counters.items()
        )
        return self._count_ids.setdefault(counts, len(self._count_ids))

    def finish(self) -> Steps | None:
        if not self._columns:
            return None
        pop = self._columns.pop
        details = Details(
            number=pop("step"),
            began=pop("time"),
            rank=pop("rank"),
            wall_ms=pop("wall_ms"),
            real=pop("real"),
            padded=pop("padded"),
            output_rows=pop("output_rows"),
            running=pop("running"),
            decoding=pop("decoding"),
            drafted=pop("drafted"),
            accepted=pop("accepted"),
            kv_share=pop("kv_share"),
            kv_total=pop("kv_total"),
            sync=pop("sync"),
            count_ids=pop("count_ids"),
            counts=[dict(counts) for counts in self._count_ids] if self._counting else [],
            limits=[dict(limits) for limits in self._limits],  # type: ignore[arg-type]
            limit_ids=pop("limit_ids"),
            models=sorted(self._models),
            backends=sorted(self._backends),
            joined=None if self._joined is None else Joined(*self._joined.tolist()),
            world_size=self._world_size,
            ops=dict(self._ops),
        )
        return Steps(
            pid=pop("pid"),
            kind=pop("kind"),
            shape=pop("shape"),
            new_shape=pop("new_shape"),
            stage_ms={stage: pop(stage) for stage in STAGES},
            warmup_steps=self._warmup_steps,
            warmup_ms=self._warmup_ms,
            details=details,
        )


def _refuse_newer(line: str, error: ValidationError) -> None:
    first = error.errors()[0]
    version = first["input"] if first["loc"] == ("version",) else None
    if isinstance(version, int) and version > VERSION and RECORD_MARK in line:
        raise ConfigError(
            f"these profile records have format version {version}, and this hpu-runner reads up "
            f"to {VERSION}: upgrade it"
        )
