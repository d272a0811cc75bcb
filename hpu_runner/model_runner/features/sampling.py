"""Sampling: a new token for each request that reaches the end of its tokens."""

from __future__ import annotations

import random
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Floats, Indices
from hpu_runner.forward_meta.sampling import (
    COLUMNS,
    FAILED,
    SamplingMeta,
    sampler_alternatives,
    stack_bitmasks,
)
from hpu_runner.forward_meta.step import Output
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest, as_token_ids
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.features.token_rules import TokenRules, token_table
from hpu_runner.model_runner.prepared import Owners, PreparedStep
from hpu_runner.model_runner.results import Results, token_logprobs
from hpu_runner.model_runner.sampling_params import SamplingParams, constraint_kind

SAMPLED = "sampled"  # the use of this feature's output
_NO_TOKEN = "its logits are not finite, or its options leave no token to pick"
_GREEDY_BELOW = 1e-5  # as in vLLM; dividing by less overflows
_LEAST_TOP_P = 1e-30  # still above zero in float32
_FOREVER = np.iinfo(np.int32).max


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def noise(keys: NDArray[np.uint64], positions: Indices) -> Floats:
    """Uniform in [0, 1), and a function of key and position alone: there is no state to lose."""
    bits = _mix(keys + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2.0**-24)


def _column_values(params: SamplingParams, vocab_size: int) -> dict[str, float]:
    """The request's options as the device takes them."""
    return {name: getattr(params, name) for name in COLUMNS} | {
        "temperature": params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
        "top_k": params.top_k if 0 < params.top_k < vocab_size else 0,
        "top_p": max(params.top_p, _LEAST_TOP_P),
    }


class Sampling(Feature):
    """Keeps each slot's options, gathers them into a `SamplingMeta`, and records the tokens."""

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        slots = self.table.limits.max_num_seqs
        # The system's generator has no state for a forked process to repeat.
        shared = setup.shared_seed
        self._seeds = random.SystemRandom() if shared is None else random.Random(shared)
        # The entry after the last slot's stays plain greedy, for padding rows.
        greedy = SamplingMeta.greedy(slots + 1)
        self._columns = {name: getattr(greedy, name) for name in COLUMNS}
        self._keys = np.zeros(slots, np.uint64)
        self._rules: dict[int, TokenRules] = {}  # by slot
        self._edits_until = np.zeros(slots, np.int32)  # the length up to which rules edit logits
        self._reads_output = np.zeros(slots, np.bool_)
        self._logprobs = np.full(slots, -1, np.int32)  # alternatives to report; -1 is no report

    def check(self, request: Request, checked: CheckedRequest) -> None:
        params = checked.params
        if params.bad_words:
            raise RequestError(
                "the runner has no tokenizer: give bad_words_token_ids for bad_words"
            )
        if kind := constraint_kind(params):
            raise RequestError(
                f"{kind} needs an Engine: the runner has no tokenizer, and takes a bitmask instead"
            )
        if (params.n or 1) > 1:
            raise RequestError("n needs an Engine, which runs each answer as a request")
        if params.num_beams > 1:
            raise RequestError("num_beams needs an Engine, which runs each beam as a request")
        listed = {
            "bad_words_token_ids": list(chain(*params.bad_words_token_ids)),
            "logit_bias": params.logit_bias,
            "allowed_token_ids": params.allowed_token_ids,
        }
        for what, ids in listed.items():
            if ids:
                as_token_ids(ids, what, self.info.vocab_size)

    def join(self, slot: int, request: CheckedRequest) -> bool:
        if self.info.job != "generate":
            return False
        params, vocab_size = request.params, self.info.vocab_size
        for name, value in _column_values(params, vocab_size).items():
            self._columns[name][slot] = value
        if params.temperature:
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
            self._keys[slot] = _mix(np.array([seed], np.uint64))[0]

        most_new = min(vocab_size, self.table.limits.max_model_len)
        prompt = request.tokens[request.source_len : request.num_prompt]
        rules = self._rules[slot] = TokenRules(params, prompt, self.info, most_new)
        until = _FOREVER if rules.always_edits else request.num_prompt + params.min_tokens
        self._edits_until[slot] = min(until, _FOREVER)
        self._reads_output[slot] = rules.reads_output
        self._logprobs[slot] = sampler_alternatives(params.num_logprobs, vocab_size)
        return not request.pools  # whose row is sampled only beside others, and never read

    def add_outputs(self, prepared: PreparedStep) -> None:
        slots, places, positions = prepared.complete
        if len(slots):
            owners, tokens = prepared.sampled_rows()
            prepared.add_output(SAMPLED, Output(tokens, feeds=True), owners)
            if prepared.drafts:
                positions = positions + prepared.drafts.counts[places]
            self.table.reserve_token(slots, positions)
            if self.reads_output(slots):
                prepared.read_before_next = True

    def reads_output(self, slots: Indices) -> bool:
        """Penalties and bad words depend on the last token, and are worked out on the host."""
        return bool(np.count_nonzero(self._reads_output[slots]))

    def add_sampling(self, prepared: PreparedStep) -> None:
        for output, owners in prepared.outputs.get(SAMPLED, ()):
            output.sampling = self._settings(owners, len(output.rows))

    def record(self, results: Results) -> None:
        output = results.output
        for samples, rows, (slots, places, positions) in results.of(SAMPLED):
            tokens = samples.tokens[rows].astype(np.intp)
            self.table.commit(slots, positions, tokens)
            column = np.array([FAILED]).repeat(len(output.req_ids))
            column[places] = tokens
            output.sampled_token_ids = column[:, None].tolist()
            if results.drafts:
                for place in set(places.tolist()):
                    output.sampled_token_ids[place] = tokens[places == place].tolist()
            if len(silent := (column == FAILED).nonzero()[0]):
                for place in silent.tolist():
                    output.sampled_token_ids[place] = []
                for place in places[tokens == FAILED].tolist():
                    results.fail(place, _NO_TOKEN)

            if samples.logprobs is not None:
                alternatives = self._logprobs[slots]
                for i in np.flatnonzero((alternatives >= 0) & (tokens != FAILED)).tolist():
                    name = output.req_ids[places[i]]
                    if before := output.logprobs.get(name):
                        output.accepted_logprobs.setdefault(name, []).append(before)
                    output.logprobs[name] = token_logprobs(samples, rows[i], alternatives[i])

    def warmup(self) -> Iterator[tuple[int, SamplingParams]]:
        yield 1, SamplingParams()
        if self.info.job == "generate":
            columns = {name: column.warmup for name, column in COLUMNS.items()}
            tables = {"logit_bias": {0: 1}, "allowed_token_ids": (0,)}
            yield 1, SamplingParams().replace(**columns, **tables, seed=0, logprobs=1)

    def draws(self, slots: Indices, lengths: Indices, size: int) -> SamplingMeta:
        """`size` rows, of which the first have these requests' columns and noise, and no rules."""
        padded = slots
        if size > len(slots):
            padded = np.concatenate([slots, np.full(size - len(slots), -1)])
        columns: dict[str, Any] = {name: values[padded] for name, values in self._columns.items()}
        meta = SamplingMeta(**columns, noise=np.zeros(size, np.float32))
        if np.count_nonzero(meta.temperature):
            meta.noise[: len(slots)] = noise(self._keys[slots], lengths)
        return meta

    def _settings(self, owners: Owners, size: int) -> SamplingMeta:
        slots, _, lengths = owners
        meta = self.draws(slots, lengths, size)
        most_logprobs = max(self._logprobs[slots].tolist())
        meta.num_logprobs = None if most_logprobs < 0 else most_logprobs

        edited = lengths < self._edits_until[slots]
        if np.count_nonzero(edited):
            allowed, bias, history = {}, {}, {}
            for row in np.flatnonzero(edited).tolist():
                rules = self._rules[slots[row]]
                output = self.table.output_of(slots[row], lengths[row])
                if rules.allowed is not None:
                    allowed[row] = rules.allowed
                bias[row] = rules.bias(output)
                if rules.history:
                    drafts = lengths[row] - self.table.lengths.computed[slots[row]]
                    history[row] = rules.history.entries(output, drafts)
            meta.allowed = stack_bitmasks(allowed, size)
            meta.bias, meta.history = token_table(bias, size), token_table(history, size)
        return meta
