"""The stop rules that need no text: end tokens, stop tokens, stop sequences and lengths."""

from __future__ import annotations

from itertools import chain

import numpy as np

from hpu_runner.forward_meta.sampling import FAILED
from hpu_runner.model_runner.batch import FinishReason, Request
from hpu_runner.model_runner.checked import CheckedRequest, as_token_ids
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.features.sampling import SAMPLED
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.results import Results
from hpu_runner.model_runner.sampling_params import SamplingParams


class _Rules:
    """One request's stop options."""

    def __init__(self, params: SamplingParams) -> None:
        self.ignore_eos, self.min_tokens = params.ignore_eos, params.min_tokens
        self.stops = {(token,) for token in params.stop_token_ids} | {*params.stop_token_sequences}
        self.lengths = {len(stop) for stop in self.stops}


class Stops(Feature):
    """Ends requests, unless the engine has taken that on itself."""

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        limits, self._applies = self.table.limits, setup.apply_stop_rules
        # The last token is never written to the cache, so it needs no block.
        blocks = self.table.tables.pad_block
        self._room = self.table.retention.longest(blocks, limits.max_model_len - 1) + 1
        self._is_eos = np.zeros(self.info.vocab_size, np.bool_)
        self._is_eos[list(self.info.eos_token_ids)] = True
        self._final_len = np.zeros(limits.max_num_seqs, np.int32)
        self._has_stops = np.zeros(limits.max_num_seqs, np.bool_)
        self._rules: dict[int, _Rules] = {}  # by slot

    def check(self, request: Request, checked: CheckedRequest) -> None:
        params, vocab_size = checked.params, self.info.vocab_size
        if params.stop_token_ids or params.stop_token_sequences:
            as_token_ids(params.stop_token_ids, "stop_token_ids", vocab_size)
            as_token_ids(chain(*params.stop_token_sequences), "stop_token_sequences", vocab_size)

    def join(self, slot: int, request: CheckedRequest) -> bool:
        if not self._applies or self.info.job != "generate":
            return False
        wanted = min(request.num_prompt + request.params.max_tokens, self._room)
        self._final_len[slot] = max(wanted, len(request.tokens) + 1)
        rules = self._rules[slot] = _Rules(request.params)
        self._has_stops[slot] = bool(rules.stops)
        return not request.pools

    def add_outputs(self, prepared: PreparedStep) -> None:
        """A request's length is known before its token is, so the next step can leave it out."""
        slots, _, positions = prepared.complete
        self.table.end_after_this_step(slots[positions + 1 >= self._final_len[slots]])

    def record(self, results: Results) -> None:
        for samples, rows, (slots, places, positions) in results.of(SAMPLED):
            tokens = samples.tokens[rows]
            # Most rows in most steps need no second look.
            may_end = self._is_eos.take(tokens) | self._has_stops[slots]
            for i in (may_end | (positions + 1 >= self._final_len[slots])).nonzero()[0].tolist():
                token, place = tokens.item(i), places.item(i)
                if (
                    token == FAILED
                    or results.output.req_ids[place] in results.output.finish_reasons
                ):
                    continue
                if why := self._why(slots.item(i), token, positions.item(i)):
                    results.end(place, why)
                    if results.drafts and (later := places[i + 1 :].tolist().count(place)):
                        results.drop_last(place, later)

    def _why(self, slot: int, token: int, position: int) -> FinishReason | None:
        rules, output = self._rules[slot], self.table.output_of(slot, position + 1)
        if self._is_eos[token] and not rules.ignore_eos:
            return "stop"
        if len(output) > rules.min_tokens and any(
            tuple(output[-length:].tolist()) in rules.stops for length in rules.lengths
        ):
            return "stop"
        return "length" if position + 1 >= self._final_len[slot] else None
