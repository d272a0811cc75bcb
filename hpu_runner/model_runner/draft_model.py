"""A draft model: a second, smaller model on the runner's device, with a KV cache of its own.

That cache has the same block ids as the model's, so the engine need not know of it. Every rank
holds the whole draft model. Whatever it computes is only a guess, and can make no token wrong.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.build import Rows, Tables, build_forward_meta, needed_shape
from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.forward_meta.sampling import COLUMNS, SamplingMeta
from hpu_runner.forward_meta.shapes import Buckets, ExactSizes
from hpu_runner.forward_meta.step import Output, Step
from hpu_runner.model_runner import sizing
from hpu_runner.model_runner.request_check import RequestChecker
from hpu_runner.model_runner.shape_guard import ShapeGuard
from hpu_runner.model_runner.warmup import Pinned, unmixed_sizes
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.files.tokenizer_file import find_vocabulary
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.groups import Ranks

_log = logging.getLogger("hpu_runner")

_DEAREST_PASS = 0.3  # a dearer draft model counts as this, or it would never be used
_SAME_TOKENS = 0.9  # models of one family often differ in their special tokens
_HOST_SHARE = 1.15  # a small model's step is longer by this than its weights would have it


class DraftPass(NamedTuple):
    """One run of the draft model, and the tokens that it samples, if any."""

    meta: ForwardMeta
    output: Output | None = None


def check_draft_model(draft: Checkpoint, target: Checkpoint, config: RunnerConfig) -> None:
    name, info = config.speculative_model, draft.info
    if not info.is_language_model:
        raise ConfigError(f"{name} cannot draft: {info.architecture} is no causal language model")
    if info.vocab_size > target.info.vocab_size:
        raise ConfigError(
            f"{name} cannot draft for {config.model}: its vocabulary is larger "
            f"({info.vocab_size} against {target.info.vocab_size})"
        )
    if config.max_model_len and config.max_model_len > info.position_limit:
        raise ConfigError(
            f"the draft model {name} has only {info.position_limit} positions: lower max_model_len"
        )
    ours, theirs = find_vocabulary(target.folder), find_vocabulary(draft.folder)
    if ours and theirs and len(ours.items() & theirs.items()) < _SAME_TOKENS * len(ours):
        raise ConfigError(f"{name} cannot draft for {config.model}: their tokenizers differ")


class DraftModel:
    """A loaded draft model. Call `allocate_cache` and `warm_up` next, as for the runner."""

    def __init__(
        self, checkpoint: Checkpoint, beside: Backend, config: RunnerConfig, step_bytes: int
    ) -> None:
        """`step_bytes` is the `sizing.step_bytes` of the model that it drafts for."""
        from hpu_runner.models.loader import load_model  # imports Paddle

        options, self.checkpoint, self._beside = beside.options, checkpoint, beside
        self._limits = limits = options.limits
        self.backend = beside.beside(
            BackendOptions(
                limits,
                options.dtype,
                # A small model guesses badly in int4, and has no scales for fp8.
                "int8" if options.quantization in ("int8", "int4") else None,
                threads=options.threads,
                local_ranks=options.local_ranks,
                device_id=options.device_id,
            )
        )
        self._layout = checkpoint.cache_layout(Ranks(), limits.max_model_len)
        self.block_bytes = self.backend.block_bytes(self._layout)
        self.shapes = ShapeGuard(self._plan(), self.backend.compiles_shapes, config.strict_shapes)
        # Its decode step's time, as a share of the model's.
        cost = _HOST_SHARE * sizing.step_bytes(checkpoint, Ranks(), self.backend) / step_bytes
        self.pass_cost = min(cost, _DEAREST_PASS)
        if cost > 2 * _DEAREST_PASS:
            _log.warning(
                "the draft model takes about %.1f times the model's time for a token, so it will "
                "slow generation down: choose a smaller one", cost,
            )  # fmt: skip
        try:
            sizing.check_weights_fit(checkpoint, Ranks(), self.backend)
        except sizing.NoRoomError as error:
            raise sizing.NoRoomError(f"no room for the draft model: {error}") from None
        self._model = load_model(checkpoint, self.backend, Ranks())
        self._forward = self.backend.capture(self._model.forward)

    def allocate_cache(self, num_blocks: int) -> None:
        self.backend.allocate_cache(self._layout, num_blocks)

    def view(self, tables: Tables) -> Tables:
        """The requests' tables as this model reads them: all its cache groups use the first."""
        first, windows = tables.block_tables[0], self._layout.windows
        shared = np.broadcast_to(first, (len(windows), *first.shape))
        return replace(tables, block_tables=shared, windows=windows)

    def lay_out(
        self, tables: Tables, prefill: Rows, decode: Rows, shapes: ShapeGuard | None = None
    ) -> ForwardMeta:
        shapes = shapes or self.shapes
        need = needed_shape(prefill, decode, tables.block_size, tables.windows[0])
        meta = build_forward_meta(tables, prefill, decode, shapes.fit(need), shapes)
        meta.token_ids[meta.token_ids >= self.checkpoint.info.vocab_size] = 0
        return meta

    def output(self, rows: Ints, places: Ints, sampling: SamplingMeta) -> Output:
        """Tokens for these rows, which go to these places in the feed. `sampling` is padded."""
        sampling.top_k[sampling.top_k >= self.checkpoint.info.vocab_size] = 0
        padded = np.zeros(len(sampling.noise), np.int32)
        padded[: len(rows)] = rows
        return Output(padded, sampling, feeds=True, feed_places=places)

    def run(self, passes: Sequence[DraftPass]) -> list[Any]:
        """Launch the passes, after one upload for them all. Returns their samples' handles."""
        backend, handles = self.backend, []
        self._beside.synchronize()  # it has been read, unless its last step had nothing to read
        metas = {str(at): meta for at, (meta, _) in enumerate(passes)}
        backend.upload(Step(metas, [output for _, output in passes if output], chained=True))
        for meta, output in passes:
            backend.feed(meta)
            states = self._forward(meta.ids_remove_padding, meta)
            meta.device = None  # a long prompt's masks must not add up
            if output:
                logits = self._model.compute_logits(backend.gather_rows(states, output))
                handles.append(backend.sample(logits, output))
        return handles

    def warm_up(self, requests: RequestChecker) -> None:
        """One token in the pad block, padded to each size. No pass has both parts."""
        buckets, pad_block = self.shapes.buckets, requests.num_blocks
        if not (sizes := unmixed_sizes(buckets, requests)):
            return
        zero, blocks = np.zeros(1, np.int32), np.full((1, 1, 1), pad_block, np.int32)
        tables = self.view(Tables(zero[None], blocks, self._limits.block_size, pad_block))
        row = Rows(zero.astype(np.intp), zero, zero + 1)

        def rehearse(size: Pinned, sampling: SamplingMeta) -> None:
            shapes = self.shapes.for_warmup(size)
            if size.shape.prefill_tokens:
                passes = [DraftPass(self.lay_out(tables, row, Rows(), shapes))]
            else:
                meta = self.lay_out(tables, Rows(), row, shapes)
                meta.feed_rows = np.full_like(meta.token_ids, -1)
                passes = [DraftPass(meta, self.output(zero, zero, sampling))]
            for handle in self.run(passes):
                self.backend.read_samples(handle)

        decode = next(size for size in sizes if size.shape.decode_rows)
        with self.backend.warming_up():
            for size in sizes:
                rehearse(size, SamplingMeta.greedy(size.outputs))
            for rows in buckets.output_sizes():
                drawn = SamplingMeta.greedy(rows)
                for name, column in COLUMNS.items():
                    getattr(drawn, name)[0] = column.warmup
                rehearse(decode, SamplingMeta.greedy(rows))
                rehearse(decode, drawn)
        self.backend.fill_blocks([pad_block], 0.0)

    def _plan(self) -> Buckets:
        """The coarsest, since the draft model's padding costs less than a longer warmup."""
        from hpu_runner.forward_meta.buckets.planner import plan_buckets

        if not self.backend.compiles_shapes:
            return ExactSizes()
        return replace(plan_buckets(self._limits, os.environ, most_shapes=0), shared=())
