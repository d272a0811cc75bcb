"""`SamplingMeta`'s six rules, row by row, in float64 and with a full sort."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats, Ints
from hpu_runner.forward_meta.sampling import FAILED, Samples, SamplingMeta, TokenTable

Row = NDArray[np.float64]  # [V]


def sample(logits: Floats, meta: SamplingMeta) -> Samples:
    """logits: [R, V]"""
    raw = _masked(logits.astype(np.float64), meta.bitmask)
    finite = np.isfinite(logits.max(axis=1)) & np.isfinite(raw.max(axis=1))
    raw[~finite] = 0.0
    if meta.forced is None:
        allowed = _masked(raw, meta.allowed)
        picks = [_draw(_edit(row, meta, r), meta, r) for r, row in enumerate(allowed)]
    else:
        picks = meta.forced.tolist()
    samples = Samples(np.where(finite, picks, FAILED).astype(np.int32))

    if meta.num_logprobs is not None:
        logprobs = raw - np.logaddexp.reduce(raw, axis=1, keepdims=True)
        picked = (np.arange(len(raw)), samples.tokens)
        top = np.argsort(-raw, axis=1, kind="stable")[:, : meta.num_logprobs]
        samples.logprobs = logprobs[picked].astype(np.float32)
        samples.ranks = 1 + (raw > raw[picked][:, None]).sum(axis=1, dtype=np.int32)
        samples.top_tokens = top.astype(np.int32)
        samples.top_logprobs = np.take_along_axis(logprobs, top, axis=1).astype(np.float32)
    return samples


def _masked(logits: NDArray[np.float64], bitmask: Ints | None) -> NDArray[np.float64]:
    if bitmask is None:
        return logits
    tokens = np.arange(logits.shape[1])
    return np.where((bitmask[:, tokens // 32] >> (tokens % 32)) & 1, logits, -np.inf)


def _entries(table: TokenTable | None, r: int) -> tuple[Ints, Floats]:
    if table is None:
        return np.empty(0, np.int32), np.empty(0, np.float32)
    own = slice(table.starts[r], table.starts[r + 1])
    return table.tokens[own], table.values[own]


def _edit(raw: Row, meta: SamplingMeta, r: int) -> Row:
    row = raw.copy()
    tokens, bias = _entries(meta.bias, r)
    row[tokens] += bias

    tokens, counts = _entries(meta.history, r)
    seen, penalty = row[tokens], meta.repetition_penalty[r]
    row[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
    row[tokens] -= counts * meta.frequency_penalty[r] + (counts > 0) * meta.presence_penalty[r]
    return row


def _draw(row: Row, meta: SamplingMeta, r: int) -> int:
    if row.max() == -np.inf:
        return FAILED
    if meta.temperature[r] == 0:
        return int(row.argmax())

    weights = np.exp((row - row.max()) / meta.temperature[r])
    weights[weights < meta.min_p[r]] = 0.0
    if 0 < meta.top_k[r] < len(row):
        weights[row < np.sort(row)[-meta.top_k[r]]] = 0.0
    if meta.top_p[r] < 1:
        falling = np.sort(weights)[::-1]
        last_kept = np.searchsorted(falling.cumsum(), meta.top_p[r] * falling.sum())
        weights[weights < falling[min(last_kept, len(row) - 1)]] = 0.0

    running = weights.cumsum()
    return int(np.searchsorted(running, meta.noise[r] * running[-1], side="right"))
