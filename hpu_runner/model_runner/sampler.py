"""The host's half of sampling: each slot's settings, gathered into a step's `SamplingMeta`."""

from __future__ import annotations

import random

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats, Indices, Ints
from hpu_runner.forward_meta.step import SamplingMeta, TokenTable
from hpu_runner.model_runner.request_checks import CheckedRequest
from hpu_runner.model_runner.shared_inputs import SharedInputs
from hpu_runner.model_runner.token_rules import Entries, TokenRules
from hpu_runner.models.info import ModelInfo

_GREEDY_BELOW = 1e-5  # as in vLLM; dividing by less overflows
_LEAST_TOP_P = 1e-30  # still above zero in float32
_FOREVER = np.iinfo(np.int32).max
# temperature, top_p, min_p, and the repetition, presence and frequency penalties
_PLAIN = (0.0, 1.0, 0.0, 1.0, 0.0, 0.0)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def noise(keys: NDArray[np.uint64], positions: Indices) -> Floats:
    """Uniform in [0, 1), and a function of key and position alone: there is no state to lose."""
    bits = _mix(keys + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2.0**-24)


class Sampler:
    """S: slots. Its arrays have one more entry, always plain greedy, for padding rows."""

    def __init__(self, inputs: SharedInputs, info: ModelInfo, seed: int) -> None:
        size = inputs.limits.max_num_seqs + 1
        self._inputs, self._info = inputs, info
        self._seeds = random.Random(seed)  # ranks that share requests must draw alike
        self._values = np.array(_PLAIN, np.float32)[:, None].repeat(size, axis=1)
        self._top_k = np.zeros(size, np.int32)
        self._keys = np.zeros(size, np.uint64)
        self._edits_until = np.zeros(size, np.int32)  # the length up to which rules edit logits
        self.rules: dict[int, TokenRules] = {}  # by slot
        self.reads_output = np.zeros(size, np.bool_)
        self.has_stops = np.zeros(size, np.bool_)
        self.ignores_eos = np.zeros(size, np.bool_)
        self.logprobs = np.full(size, -1, np.int32)  # alternatives to report; -1 is no report
        self.prompt_logprobs = np.full(size, -1, np.int32)

    def join(self, slot: int, request: CheckedRequest) -> None:
        params, vocab_size = request.params, self._info.vocab_size
        self._values[:, slot] = (
            params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
            max(params.top_p, _LEAST_TOP_P),
            params.min_p,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )
        self._top_k[slot] = params.top_k if 0 < params.top_k < vocab_size else 0
        if params.temperature:
            seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % 2**64
            self._keys[slot] = _mix(np.array([seed], np.uint64))[0]

        most_new = min(vocab_size, self._inputs.limits.max_model_len)
        prompt = request.tokens[: request.num_prompt]
        rules = self.rules[slot] = TokenRules(params, prompt, self._info.eos_token_ids, most_new)
        until = _FOREVER if rules.always_edits else request.num_prompt + params.min_tokens
        self._edits_until[slot] = min(until, _FOREVER)
        self.reads_output[slot], self.has_stops[slot] = rules.reads_output, rules.has_stops
        self.ignores_eos[slot] = params.ignore_eos
        for wanted, count in (
            (self.logprobs, params.logprobs),
            (self.prompt_logprobs, params.prompt_logprobs),
        ):
            wanted[slot] = -1 if count is None else min(count, vocab_size)

    def output_of(self, slot: int, length: int) -> Ints:
        return self._inputs.tables.token_ids[slot, self._inputs.num_prompt[slot] : length]

    def for_sampling(self, slots: Indices, lengths: Indices, size: int) -> SamplingMeta:
        """`size` rows, of which the first sample the next token of `slots`, now `lengths` long."""
        meta = self._settings(slots, size)
        if np.count_nonzero(meta.temperature):
            meta.noise[: len(slots)] = noise(self._keys[slots], lengths)
        most_logprobs = max(self.logprobs[slots].tolist())
        meta.num_logprobs = None if most_logprobs < 0 else most_logprobs

        edited = lengths < self._edits_until[slots]
        if np.count_nonzero(edited):
            allowed, bias, history = {}, {}, {}
            for row in np.flatnonzero(edited).tolist():
                rules, output = self.rules[slots[row]], self.output_of(slots[row], lengths[row])
                allowed[row], bias[row] = rules.allowed, rules.bias(output)
                history[row] = rules.history.entries(output) if rules.history else None
            meta.allowed, meta.bias, meta.history = (
                _table(entries, size) for entries in (allowed, bias, history)
            )
        return meta

    def for_scoring(self, slots: Indices, targets: Ints, size: int) -> SamplingMeta:
        """`size` rows, of which the first report the log-probabilities of `targets`."""
        meta = self._settings(slots[:0], size)
        meta.forced = np.pad(targets, (0, size - len(targets)))
        meta.num_logprobs = int(self.prompt_logprobs[slots].max())
        return meta

    def _settings(self, slots: Indices, size: int) -> SamplingMeta:
        if size > len(slots):
            slots = np.concatenate([slots, np.full(size - len(slots), -1)])
        temperature, top_p, min_p, repetition, presence, frequency = self._values.take(slots, 1)
        return SamplingMeta(
            temperature=temperature,
            top_k=self._top_k[slots],
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition,
            presence_penalty=presence,
            frequency_penalty=frequency,
            noise=np.zeros(size, np.float32),
        )


def _table(by_row: dict[int, Entries | None], size: int) -> TokenTable | None:
    present = {row: entries for row, entries in by_row.items() if entries and len(entries[0])}
    if not present:
        return None
    tokens, values = zip(*present.values(), strict=True)
    counts = np.zeros(size + 1, np.int32)
    counts[1:][list(present)] = [len(own) for own in tokens]
    return TokenTable(counts.cumsum(dtype=np.int32), np.concatenate(tokens), np.concatenate(values))
