"""Reads the text log, this runner's or FastDeploy's, whose ranks all write to one file."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from functools import lru_cache
from typing import Final

import numpy as np

from hpu_runner.profiling import facts
from hpu_runner.profiling.reports import steps
from hpu_runner.profiling.reports.steps import Array, Columns, Steps, group_rows

STAGE_MARK: Final = " time(ms): "

# A step's lines, in order. A line that does not come later than the one before opens a new step.
_ORDER: Final = (
    facts.PREPARE,
    facts.MODEL,  # with the encoder's shapes
    facts.MODEL,  # with the decoder's
    facts.REBUILD_PADDING,
    facts.COMPUTE_LOGITS,
    facts.SAMPLER,
    steps.UPDATE_INPUTS,
    steps.SAVE_OUTPUT,
    steps.POST_PROCESS_HPU,
    facts.POST_PROCESS,
    steps.STEP_PADDLE,
)
_STAGES: Final = tuple(dict.fromkeys(_ORDER))
_ENCODER, _DECODER, _BROKEN = 1, 2, -1
_STAGE_OF_PLACE: Final = np.array([_STAGES.index(stage) for stage in _ORDER])

_OURS = "hpu_runner"
_NAME = "|".join(_STAGES)
# The usual prefix (level, clock, process, source), perhaps after a collector's; or any other.
_LINE: Final = re.compile(
    rf"\n(?:(?:INFO +|.*?INFO +).{{23}} (\d{{1,9}} +(?:{_OURS})?)[^ \n]+ |(?:.*?\W)??)"
    rf"({_NAME})(?: execution)? time\(ms\): (\d{{1,15}}(?:\.\d+)?(?:e-\d+)?)(.*)",
    re.ASCII,
)
# FastDeploy prints a tensor's shape, which is [2] or, on later Paddles, paddle.Size([2]).
_SHAPE = r"(?:paddle\.Size\()?\[(\d{1,9}(?:, \d{1,9})?)?\]\)?"
_TAIL: Final = re.compile(
    rf", BT=(\d{{1,9}})(?:, block_list_(\w*)shape={_SHAPE}, block_indices_\2shape={_SHAPE})?\s*",
    re.ASCII,
)
_BLANK: Final = re.compile(r"\n[ \t]*(?=\n)")

# One parsed line. The last three are BT and the sizes of the block list and the block indices.
_ROW: Final = np.dtype([("pid", "i4"), ("ms", "f8"), ("place", "i4"), ("sizes", "i4", 3)])


def count_lines(text: str) -> int:
    """Blank ones aside."""
    framed = f"\n{text}\n"
    return framed.count("\n") - 1 - len(_BLANK.findall(framed))


class TextReader:
    """Gathers the lines of a text log, a chunk at a time, into `Steps`."""

    def __init__(self) -> None:
        self._columns = Columns()
        self._open: dict[int, Array] = {}  # by process, the lines of a step that may go on

    def read(self, chunk: str) -> int:
        """Take in these lines. Returns how many were skipped."""
        # One flat list, of five strings to a line: `findall` spends as long again on its tuples.
        pieces = _LINE.split(f"\n{chunk}")
        if pieces[-2:] == ["", ""]:
            del pieces[-5:]  # the file ends in a number, which may be cut short
        rows = _parse(*(pieces[group::5] for group in range(1, 5)))
        for pid in np.unique(rows["pid"]).tolist():
            lines = np.concatenate([self._open.get(pid, rows[:0]), rows[rows["pid"] == pid]])
            last = np.flatnonzero(_opens_step(lines))[-1]
            self._add(lines[:last])
            self._open[pid] = lines[last:].copy()
        return count_lines(chunk) - len(rows)

    def _add(self, lines: Array) -> None:
        opens = _opens_step(lines)
        step, count = opens.cumsum() - 1, int(opens.sum())
        stage_ms = np.full((len(_STAGES), count), np.nan)
        stage_ms[_STAGE_OF_PLACE[lines["place"]], step] = lines["ms"]
        sizes = np.full((2, count, 3), -1, np.int32)
        for side, place in enumerate((_ENCODER, _DECODER)):
            chosen = lines["place"] == place
            sizes[side, step[chosen]] = lines["sizes"][chosen]
        kind, shape = _shapes(*sizes)
        self._columns.extend(
            {
                **dict(zip(_STAGES, stage_ms, strict=True)),
                "pid": lines["pid"][opens],
                "kind": kind,
                "shape": shape,
            }
        )

    def finish(self) -> Steps | None:
        for lines in self._open.values():
            self._add(lines)
        if not self._columns:
            return None
        pop = self._columns.pop
        pid, shape, kind = pop("pid"), pop("shape"), pop("kind")
        stage_ms = {name: ms for name in _STAGES if not np.isnan(ms := pop(name)).all()}
        serving = ~_fastdeploy_warmup(stage_ms, len(pid))
        new_shape = np.zeros(len(pid), bool)
        new_shape[np.unique(group_rows(np.c_[pid, shape])[1], return_index=True)[1]] = True
        outer = (facts.PREPARE, facts.MODEL, facts.POST_PROCESS, steps.STEP_PADDLE)
        warmup_ms = sum(np.nansum(stage_ms[s][~serving]) for s in outer if s in stage_ms)
        for name, ms in stage_ms.items():
            stage_ms[name] = ms[serving]
        return Steps(
            pid=pid[serving],
            kind=kind[serving],
            shape=shape[serving],
            new_shape=(new_shape & (kind != steps.UNKNOWN))[serving],
            stage_ms={name: ms for name, ms in stage_ms.items() if not np.isnan(ms).all()},
            warmup_steps=int((~serving).sum()),
            warmup_ms=float(warmup_ms),
        )


def _parse(writers: list[str], names: list[str], times: list[str], tails: list[str]) -> Array:
    """Lines repeat, but for their time, so each distinct remainder is parsed once."""
    ids: dict[tuple[str, str, str], int] = defaultdict(itertools.count().__next__)
    which = np.fromiter(map(ids.__getitem__, zip(writers, names, tails, strict=True)), np.intp)
    parsed = np.array([_message(*message) for message in ids], np.int32).reshape(-1, 5)[which]
    rows = np.empty(len(times), _ROW)
    rows["ms"] = np.fromiter(map(float, times), float, len(times))
    rows["pid"], rows["place"], rows["sizes"] = parsed[:, 0], parsed[:, 1], parsed[:, 2:]
    return rows.compress(rows["place"] != _BROKEN)


@lru_cache(maxsize=1 << 14)
def _message(writer: str | None, name: str, tail: str) -> tuple[int, ...]:
    """A line's process, its place in `_ORDER`, and its sizes."""
    writer = writer or ""
    pid, no_sizes = int(writer.removesuffix(_OURS) or 0), (-1, -1, -1)
    if name in (steps.UPDATE_INPUTS, steps.SAVE_OUTPUT) and not tail.strip():
        return pid, _ORDER.index(name), *no_sizes
    if not (match := _TAIL.fullmatch(tail)):
        return pid, _BROKEN, *no_sizes
    if name != facts.MODEL:
        return pid, _ORDER.index(name), *no_sizes
    tokens, side, sizes = int(match[1]), match[2], (_size(match[3]), _size(match[4]))
    if side == "encoder_":
        return pid, _ENCODER, tokens, *sizes
    if side != "decoder_":
        return pid, _DECODER, *no_sizes
    if sizes == (1, 1) and tokens > 1 and not writer.endswith(_OURS):
        sizes = (0, 0)  # FastDeploy's stand-in for an absent part has one element
    return pid, _DECODER, tokens, *sizes


def _size(shape: str | None) -> int:
    rows, _, columns = (shape or "0").partition(", ")
    return min(int(rows) * int(columns or 1), 2**31 - 1)


def _opens_step(lines: Array) -> Array:
    return np.diff(lines["place"], prepend=len(_ORDER)) <= 0


def _shapes(encoder: Array, decoder: Array) -> tuple[Array, Array]:
    """From the [N, 3] sizes of the two `Model` lines, each step's kind and `Steps.shape`."""
    tokens, blocks, rows = decoder.T
    prompt = np.maximum(tokens - rows, 0)
    kind = np.select(
        [(encoder[:, 0] < 0) | (tokens < 0), prompt == 0, rows == 0],
        [steps.UNKNOWN, steps.DECODE, steps.PREFILL],
        steps.MIXED,
    )
    shape = np.c_[prompt, encoder[:, 1] * (prompt > 0), rows, blocks * (rows > 0), 0 * rows]
    shape[kind == steps.UNKNOWN] = 0
    return kind.astype(np.uint8), shape.astype(np.int32)


def _fastdeploy_warmup(stage_ms: dict[str, Array], count: int) -> Array:
    """FastDeploy logs its warmup too: the steps that finish post-processing and save nothing."""
    if not {steps.SAVE_OUTPUT, steps.POST_PROCESS_HPU} <= stage_ms.keys():
        return np.zeros(count, bool)
    unsaved: Array = np.isnan(stage_ms[steps.SAVE_OUTPUT])
    unsaved &= ~np.isnan(stage_ms[steps.POST_PROCESS_HPU])
    return unsaved
