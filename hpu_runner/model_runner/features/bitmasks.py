"""Structured output: the engine's bitmasks, which say what each request may sample in one step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.sampling import bitmask_words, stack_bitmasks
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.features.sampling import SAMPLED
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.results import Results


class Bitmasks(Feature):
    """A feature of the one step that the masks came for. Making it checks and copies them.

    It needs no warmup of its own, since `allowed_token_ids` runs the same kernels.
    """

    def __init__(
        self, setup: FeatureSetup, prepared: PreparedStep, given: Mapping[str, Ints]
    ) -> None:
        super().__init__(setup)
        if not isinstance(given, Mapping):
            raise RequestError(f"expected bitmasks by request id, got {type(given).__name__}")
        self._used: Counter[str] = Counter()  # rows, by request id
        self._by_output = []
        for output, owners in prepared.outputs.get(SAMPLED, ()):
            names = (prepared.req_ids[place] for place in owners.places.tolist())
            by_row = {
                row: self._next_row(name, given[name])
                for row, name in enumerate(names)
                if name in given
            }
            self._by_output.append((output, stack_bitmasks(by_row, len(output.rows))))

    def add_sampling(self, prepared: PreparedStep) -> None:
        for output, bitmask in self._by_output:
            if output.sampling:
                output.sampling.bitmask = bitmask

    def record(self, results: Results) -> None:
        """A token that the mask forbids is no alternative."""
        output = results.output
        for name in output.logprobs.keys() & self._used.keys():
            for entry in (*output.accepted_logprobs.get(name, ()), output.logprobs[name]):
                for token in [token for token, value in entry.top.items() if value == -math.inf]:
                    del entry.top[token]

    def _next_row(self, name: str, bitmask: Ints) -> Ints:
        row, words = self._used[name], bitmask_words(self.info.vocab_size)
        is_array = isinstance(bitmask, np.ndarray)
        if not (is_array and bitmask.dtype == np.int32 and bitmask.shape[1:] == (words,)):
            got = f"{bitmask.dtype} {list(bitmask.shape)}" if is_array else type(bitmask).__name__
            raise RequestError(f"a bitmask is an int32 array of [rows, {words}], got {got}", name)
        if row == len(bitmask):
            raise RequestError(f"its bitmask has {row} rows, and it samples more positions", name)
        self._used[name] += 1
        own: Ints = bitmask[row]
        return own
