"""The sampler, on logits that every back end represents exactly, ties included."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.sampling import (
    FAILED,
    MAX_LOGPROBS,
    SamplingMeta,
    TokenTable,
    bitmask_of,
    bitmask_words,
)
from hpu_runner.forward_meta.step import FORWARD, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import EmbeddingSpec, Projection
from hpu_runner.verify.bench import VOCAB, Bench, Case, Results, ints

if TYPE_CHECKING:
    from paddle import Tensor

_ROWS = 10
_ROUNDS = 4
_Option = Callable[["_Logits", SamplingMeta], None]


class _Logits:
    """[_ROWS, vocab], which a head copies out of its weights when it is given one-hot rows."""

    def __init__(self, bench: Bench, vocab: int) -> None:
        self.bench, self.random = bench, bench.random
        values = 3 * self.random.standard_normal((32, vocab))
        values[0, [vocab - 1, 7]] = values[0].max() + 1  # a tie for the first place
        values[1] -= 32  # all negative, which penalties treat differently
        self.values = values.astype(ml_dtypes.bfloat16).astype(np.float32)
        self._head = bench.backend.head(Projection(self.values.T))

    def on_device(self, rows: int, nan_row: int | None = None) -> Tensor:
        one_hot = np.eye(rows, len(self.values), dtype=np.float32)
        if nan_row is not None:
            one_hot[nan_row, 0] = np.nan
        return self._head(self.bench.backend.from_host(one_hot))

    def some(self, *choices: float) -> list[float]:
        return [float(value) for value in self.random.choice(choices, _ROWS)]

    def table(self, rows: int, *choices: float) -> TokenTable:
        """Up to 6 of each row's 12 likeliest tokens, where an edit shows; none for padding."""
        likeliest = np.argsort(-self.values[:_ROWS], kind="stable")[:, :12]
        tokens = [self.random.permutation(row)[: self.random.integers(7)] for row in likeliest]
        counts = [len(own) for own in tokens] + [0] * (rows - _ROWS)
        values = self.random.choice(choices, sum(counts)).astype(np.float32)
        starts = ints([0, *np.cumsum(counts)])
        return TokenTable(starts, np.concatenate(tokens).astype(np.int32), values)

    def bitmask(self, rows: int) -> Ints:
        """Rows that allow half of the tokens, an eighth or all. The spare bits are random too."""
        shape = (3, rows, bitmask_words(self.values.shape[1]))
        words = self.random.integers(-(2**31), 2**31, shape, np.int32)
        bitmask: Ints = words[0]
        bitmask[1::3] &= words[1, 1::3] & words[2, 1::3]
        bitmask[2::3] = bitmask[_ROWS:] = -1
        return bitmask


def _temperature(logits: _Logits, meta: SamplingMeta) -> None:
    meta.temperature[:_ROWS] = logits.some(0, 0.3, 1, 1, 2)
    meta.noise[:_ROWS] = logits.random.random(_ROWS, np.float32)


def _top_k(logits: _Logits, meta: SamplingMeta) -> None:
    meta.top_k[:_ROWS] = logits.some(0, 1, 3, 50, VOCAB + 1)


def _top_p(logits: _Logits, meta: SamplingMeta) -> None:
    meta.top_p[:_ROWS] = logits.some(1, 1e-6, 0.3, 0.7, 0.9)


def _min_p(logits: _Logits, meta: SamplingMeta) -> None:
    meta.min_p[:_ROWS] = logits.some(0, 0.02, 0.3, 1)


def _penalties(logits: _Logits, meta: SamplingMeta) -> None:
    meta.repetition_penalty[:_ROWS] = logits.some(1, 0.7, 1.3)
    meta.presence_penalty[:_ROWS] = logits.some(0, -1.1, 1.9)
    meta.frequency_penalty[:_ROWS] = logits.some(0, -0.7, 0.9)
    meta.history = logits.table(len(meta.noise), 0, 1, 3)


def _bias(logits: _Logits, meta: SamplingMeta) -> None:
    meta.bias = logits.table(len(meta.noise), -np.inf, -2.1, 3.3)


def _allowed(logits: _Logits, meta: SamplingMeta) -> None:
    meta.allowed = logits.bitmask(len(meta.noise))


def _bitmask(logits: _Logits, meta: SamplingMeta) -> None:
    meta.bitmask = logits.bitmask(len(meta.noise))


def _logprobs(logits: _Logits, meta: SamplingMeta, count: int = 5) -> None:
    meta.num_logprobs = count


def _forced(logits: _Logits, meta: SamplingMeta) -> None:
    meta.forced = logits.random.integers(0, VOCAB, len(meta.noise), np.int32)


def _nothing_left(logits: _Logits, meta: SamplingMeta) -> None:
    """Row 0's mask is empty, row 1's two share no token, and row 2's only one may be banned."""
    meta.bitmask, meta.allowed = logits.bitmask(len(meta.noise)), logits.bitmask(len(meta.noise))
    meta.bias = bias = logits.table(len(meta.noise), -np.inf)
    meta.bitmask[0], meta.allowed[1] = 0, ~meta.bitmask[1]
    meta.allowed[2] = bitmask_of([bias.tokens[bias.starts[2]]], VOCAB)


def _sample(
    bench: Bench, options: tuple[_Option, ...], vocab: int = VOCAB, nan_row: int | None = None
) -> Results:
    backend, logits = bench.backend, _Logits(bench, vocab)
    bench.allocate_cache(CacheLayout.uniform(1, 1, 64))
    for turn in range(_ROUNDS):
        late = turn == _ROUNDS - 1  # the settings come after the upload
        output = bench.output(range(_ROWS))
        sampling, output.sampling = output.sampling, None if late else output.sampling
        assert sampling
        for option in options:
            option(logits, sampling)
        backend.upload(Step({FORWARD: bench.meta([(0, 0, _ROWS)])}, [output]))
        output.sampling = sampling
        given = logits.on_device(len(output.rows), nan_row)
        samples = backend.read_samples(backend.sample(given, output))
        yield "failed", samples.tokens[:_ROWS] == FAILED
        reported = samples.tokens[:_ROWS] != FAILED  # the rest of a failed row means nothing
        for field in fields(samples):
            if isinstance(values := getattr(samples, field.name), np.ndarray):
                yield field.name, values[:_ROWS][reported]
        if nan_row is None:
            yield "its logits", bench.read(given)


def _fed_tokens(bench: Bench) -> Results:
    """A step that is uploaded before the last one's tokens are read takes them on the device."""
    backend, logits = bench.backend, _Logits(bench, VOCAB)
    embed = backend.embedding(EmbeddingSpec(logits.values.T))
    bench.allocate_cache(CacheLayout.uniform(1, 1, 64))
    output = bench.output(range(_ROWS), feeds=True)
    backend.upload(Step({FORWARD: bench.meta([(0, 0, _ROWS)])}, [output]))
    handle = backend.sample(logits.on_device(len(output.rows)), output)

    meta = bench.meta([(4, 0, 5)], [(slot, 9, 1) for slot in range(3)])
    meta.feed_rows = bench.pad([*[-1] * meta.prefill.num_tokens, 7, -1, 0], -1)
    meta.token_ids[meta.feed_rows >= 0] = 0
    backend.upload(Step({FORWARD: meta}), overlapped=True)
    embedded = embed(meta.ids_remove_padding, meta)
    yield "tokens", backend.read_samples(handle).tokens[:_ROWS]
    yield "the next step's input", bench.read(embedded, meta)


_EVERYTHING = (
    _temperature,
    _top_k,
    _top_p,
    _min_p,
    _penalties,
    _bias,
    _allowed,
    _bitmask,
    _logprobs,
)

_RUNS: dict[str, Callable[[Bench], Results]] = {
    "greedy": partial(_sample, options=()),
    "temperature": partial(_sample, options=(_temperature,)),
    "top-k": partial(_sample, options=(_temperature, _top_k)),
    "top-p": partial(_sample, options=(_temperature, _top_p)),
    "min-p": partial(_sample, options=(_temperature, _min_p)),
    "penalties": partial(_sample, options=(_penalties,)),
    "bias and bans": partial(_sample, options=(_bias,)),
    "allowed tokens": partial(_sample, options=(_temperature, _allowed)),
    "bitmask": partial(_sample, options=(_bitmask, _logprobs)),
    "log-probabilities alone": partial(_sample, options=(partial(_logprobs, count=0),)),
    "top log-probabilities": partial(
        _sample, options=(_temperature, partial(_logprobs, count=MAX_LOGPROBS // 2))
    ),
    "forced tokens": partial(_sample, options=(_forced, _logprobs)),
    "every option": partial(_sample, options=_EVERYTHING),
    "every option, 5,003 tokens": partial(_sample, options=_EVERYTHING, vocab=5003),
    "rows that fail": partial(_sample, options=(_temperature, _nothing_left), nan_row=3),
    "tokens fed on the device": _fed_tokens,
}

CASES = tuple(
    Case(f"sampler: {name}", run, roundings=2, in_float32=True) for name, run in _RUNS.items()
)
