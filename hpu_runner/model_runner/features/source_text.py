"""Source texts: prompts that are read in both directions, as by BERT and by T5's encoder.

A source text takes its request's first positions, so one block table serves it and what follows.
"""

from __future__ import annotations

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.build import Rows, build_forward_meta, needed_shape
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.prepared import PreparedStep


class SourceText(Feature):
    """Marks each row's source text, and gives an encoder-decoder model its encoder's pass."""

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        self._lens = np.zeros(self.table.limits.max_num_seqs, np.int32)

    def check(self, request: Request, checked: CheckedRequest) -> None:
        if not self.info.has_source:
            return
        name, start_token = self.info.architecture, self.info.decoder_start_token_id
        length, budget = checked.num_prompt, self.table.limits.max_num_batched_tokens
        if length > budget:
            raise RequestError(
                f"{name} reads a prompt in one step, and {length} tokens exceed "
                f"max_num_batched_tokens ({budget})"
            )
        if 0 < checked.num_computed < length:
            raise RequestError(f"{name} cannot reuse part of a prompt")
        if start_token is not None and (length < 2 or checked.tokens[length - 1] != start_token):
            raise RequestError(
                f"the prompt must be a source text, then the decoder's start token ({start_token})"
            )
        checked.unsplit = length
        checked.source_len = length if start_token is None else length - 1

    def join(self, slot: int, request: CheckedRequest) -> bool:
        self._lens[slot] = request.source_len
        return request.source_len > 0

    def add_passes(self, prepared: PreparedStep) -> None:
        if self.info.decoder_start_token_id is None:
            return
        slots, starts, counts = prepared.prefill
        taken = self._lens[slots] * (starts == 0)
        if not taken.any():
            return
        prepared.prefill = Rows(slots, starts + taken, counts - taken)
        rows, tables = Rows(slots, starts, taken).where(taken > 0), self.table.tables
        bucket = prepared.shapes.fit(needed_shape(rows, Rows(), tables.block_size))
        shape = StepShape(bucket.prefill_tokens, bucket.prefill_blocks)
        prepared.step.passes["encode"] = build_forward_meta(
            tables, rows, Rows(), shape, prepared.shapes, causal=False
        )

    def add_outputs(self, prepared: PreparedStep) -> None:
        for meta in prepared.step.passes.values():
            for part in (meta.prefill, meta.decode):
                if part.num_tokens:
                    part.source_lens = self._lens[part.slots]
