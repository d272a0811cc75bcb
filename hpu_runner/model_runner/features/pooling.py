"""Pooling: one vector for a whole prompt, which is an embedding or a score."""

from __future__ import annotations

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.step import Output
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest
from hpu_runner.model_runner.feature import Feature
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.results import NOT_FINITE, Results

_POOLED = "pooled"


class Pooling(Feature):
    """Averages a prompt's states, or picks one of them, and ends the request."""

    def check(self, request: Request, checked: CheckedRequest) -> None:
        if not self.info.pooling:
            return
        if len(checked.tokens) > checked.num_prompt:
            raise RequestError(f"{self.info.architecture} generates no tokens")
        checked.needs_new_token = False

    def join(self, slot: int, request: CheckedRequest) -> bool:
        return self.info.pooling is not None

    def add_outputs(self, prepared: PreparedStep) -> None:
        assert self.info.pooling
        if not len(prepared.complete.slots):
            return
        prefill, mode = prepared.step.meta.prefill, self.info.pooling.mode
        output = Output(
            rows=prepared.last_tokens if mode == "last" else prefill.token_starts,
            lengths=prefill.token_counts if mode == "mean" else np.ones_like(prefill.token_counts),
            kind="values",
            head="finish_pooled",
        )
        prepared.add_output(_POOLED, output, prepared.complete)
        self.table.end_after_this_step(prepared.complete.slots)
        prepared.read_before_next = True  # an activation lasts only until the next upload

    def record(self, results: Results) -> None:
        assert self.info.pooling
        for vectors, rows, owners in results.of(_POOLED):
            for row, place in zip(rows.tolist(), owners.places.tolist(), strict=True):
                vector = vectors[row].copy()
                if not np.isfinite(vector).all():
                    results.fail(place, NOT_FINITE)
                    continue
                if self.info.pooling.normalize:
                    vector /= max(float(np.linalg.norm(vector)), 1e-12)
                results.output.pooled[results.output.req_ids[place]] = vector
                results.end(place, "stop")
