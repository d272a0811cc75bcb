"""One request's rules about single tokens: what to ban, favour and penalize."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from hpu_runner.forward_meta.meta import Floats, Ints
from hpu_runner.forward_meta.sampling import TokenTable, bitmask_of
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.info import ModelInfo

Entries = tuple[Ints, Floats]  # tokens, and a value for each


def _entries(values: dict[int, float]) -> Entries:
    count = len(values)
    return np.fromiter(values, np.int32, count), np.fromiter(values.values(), np.float32, count)


class History:
    """The distinct tokens so far and their counts in the output, kept at O(1) a token."""

    def __init__(self, prompt: Ints, most_new: int) -> None:
        distinct = np.unique(prompt)
        self._index = {token: i for i, token in enumerate(distinct.tolist())}
        self._tokens = np.concatenate([distinct, np.zeros(most_new, np.int32)])
        self._counts = np.zeros(len(self._tokens), np.float32)
        self._seen = 0

    def entries(self, output: Ints, drafts: int = 0) -> Entries:
        """The last `drafts` of the output may be rejected, so they count for this call alone."""
        settled = len(output) - drafts
        tokens, counts = self._settle(output[:settled])
        if drafts:
            added = Counter(output[settled:].tolist())
            new = [token for token in added if token not in self._index]
            tokens = np.concatenate([tokens, np.array(new, np.int32)])
            counts = np.concatenate([counts, np.array([added[t] for t in new], np.float32)])
            for token in added.keys() - new:
                counts[self._index[token]] += added[token]
        return tokens, counts

    def _settle(self, output: Ints) -> Entries:
        for token in output[self._seen :].tolist():
            at = self._index.setdefault(token, len(self._index))
            self._tokens[at] = token
            self._counts[at] += 1
        self._seen = len(output)
        return self._tokens[: len(self._index)], self._counts[: len(self._index)]


class TokenRules:
    """The entries that one request adds to the sampler's tables, given its output so far."""

    def __init__(
        self, params: SamplingParams, prompt: Ints, info: ModelInfo, most_new: int
    ) -> None:
        self.params = params
        self.allowed = None
        if params.allowed_token_ids is not None:
            self.allowed = bitmask_of(params.allowed_token_ids, info.vocab_size)

        repeats = params.repetition_penalty != 1
        penalized = repeats or params.presence_penalty or params.frequency_penalty
        self.history = History(prompt if repeats else prompt[:0], most_new) if penalized else None

        # A bad word's last token is banned whenever the output ends with the rest of it.
        self._banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in params.bad_words_token_ids:
            self._banned_after[word[:-1]].append(word[-1])
        self._bias = params.logit_bias | dict.fromkeys(self._banned_after.pop((), ()), -np.inf)
        self._plain_bias = _entries(self._bias) if self._bias else None
        self._word_lengths = {len(start) for start in self._banned_after}
        self._too_early = [*info.eos_token_ids, *params.stop_token_ids]

    @property
    def reads_output(self) -> bool:
        """Whether the next token's rules depend on the value of the last one."""
        return self.history is not None or bool(self._banned_after)

    @property
    def always_edits(self) -> bool:
        return self.reads_output or self.allowed is not None or bool(self._bias)

    def bias(self, output: Ints) -> Entries | None:
        banned = list(self._too_early) if len(output) < self.params.min_tokens else []
        for length in self._word_lengths:
            if length <= len(output):
                banned += self._banned_after.get(tuple(output[-length:].tolist()), ())
        return _entries(self._bias | dict.fromkeys(banned, -np.inf)) if banned else self._plain_bias


def token_table(by_row: Mapping[int, Entries | None], size: int) -> TokenTable | None:
    """The entries of some of `size` rows, or None if there are none."""
    present = {row: entries for row, entries in by_row.items() if entries and len(entries[0])}
    if not present:
        return None
    tokens, values = zip(*present.values(), strict=True)
    counts = np.zeros(size + 1, np.int32)
    counts[1:][list(present)] = [len(own) for own in tokens]
    return TokenTable(counts.cumsum(dtype=np.int32), np.concatenate(tokens), np.concatenate(values))
