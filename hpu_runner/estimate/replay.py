"""The calculated time of recorded steps under a bucket plan, on a dry card."""

from __future__ import annotations

import itertools
import json
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError, ModelError
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.shapes import Limits, StepShape
from hpu_runner.model_runner.batch import ModelForwardBatch, Request
from hpu_runner.model_runner.cache_shape import CacheShape
from hpu_runner.model_runner.dry import dry_runner
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.config_only import ConfigOnlyCheckpoint

if TYPE_CHECKING:
    from hpu_runner.ops.sim.arrays import Array

STAND_IN = "a model like Llama-3.1-8B"
_STAND_IN_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 2**24,
}


class RecordedStep(NamedTuple):
    """The sizes that one step of a profile needed, before padding."""

    need: StepShape
    output_rows: int


class Replayed(NamedTuple):
    """Seconds, each [3]: central, optimistic, pessimistic."""

    steps: Array
    warmup: Array


def replay(
    plans: Sequence[BucketPlan], steps: Sequence[RecordedStep], model: str | None, ranks: int
) -> tuple[str, list[Replayed]]:
    """Each plan's time, and for which model: `model` if it is at hand, and a decoder that fits."""
    with tempfile.TemporaryDirectory(prefix="hpu-runner-") as name:
        folder = Path(name)
        with suppress(ConfigError, ModelError):
            if model and not (checkpoint := ConfigOnlyCheckpoint.open(model)).info.has_source:
                config = RunnerConfig(model=str(checkpoint.folder), tensor_parallel_size=ranks)
                return model, [_replay(config, plan, steps, folder) for plan in plans]
        (folder / "config.json").write_text(json.dumps(_STAND_IN_CONFIG), encoding="utf-8")
        return STAND_IN, [_replay(RunnerConfig(model=name), plan, steps, folder) for plan in plans]


def _replay(
    config: RunnerConfig, plan: BucketPlan, steps: Sequence[RecordedStep], folder: Path
) -> Replayed:
    limits, path = plan.limits, folder / "plan.json"
    plan.save(path)
    config = config.replace(**asdict(limits), bucket_plan=path)
    cache = CacheShape(
        ConfigOnlyCheckpoint.open(config.model, config.revision), table_per_group=True
    )
    groups = len(cache.retention(config).windows)
    written = limits.max_num_batched_tokens // limits.block_size + 3 * limits.max_num_seqs
    config = config.replace(num_blocks=groups * (limits.max_blocks_per_seq + written))
    with closing(dry_runner(config, apply_stop_rules=False)) as runner:
        warm, running = runner.card.times(), list[str]()
        for step in steps:
            batch = _batch_like(step, limits, groups, leaving=running)
            runner.execute_model(batch)
            running = list(batch.num_scheduled_tokens)
        spent = runner.card.times() - warm
    return Replayed(spent.elapsed - spent.compiling, warm.elapsed)  # warmup may be switched off


def _batch_like(
    step: RecordedStep, limits: Limits, groups: int, leaving: list[str]
) -> ModelForwardBatch:
    """Records have only a part's totals, so its rows get equal shares.

    They read the same blocks, so that any step fits a small cache.
    """
    (tokens, prefill_blocks, decode_rows, decode_blocks), size = step.need, limits.block_size
    longest = limits.max_model_len - 1
    fewest = max(-(-prefill_blocks // limits.max_blocks_per_seq), -(-tokens // longest))
    rows = min(
        max(step.output_rows - decode_rows, fewest), limits.max_num_seqs - decode_rows, tokens
    )
    shares = [
        *zip(_shared_out(tokens, rows), _shared_out(prefill_blocks, rows), strict=True),
        *((1, blocks) for blocks in _shared_out(decode_blocks, decode_rows)),
    ]
    unused, requests, counts = itertools.count(limits.max_blocks_per_seq), [], {}
    for row, (count, blocks) in enumerate(shares):
        count, decodes = min(count, longest), row >= rows
        is_fresh = not decodes and -(-count // size) >= blocks
        end = count if is_fresh else min(max(blocks * size, 2), longest)
        start = end - count
        first = [next(unused)] if start >= size else []  # or the rows would share a prefix
        own = itertools.islice(unused, -(-end // size) - start // size)
        table = [*first, *range(1, start // size), *own]
        requests.append(
            Request(
                str(row),
                [0] * (end - decodes),
                SamplingParams(),
                [[block * groups + group for block in table] for group in range(groups)],
                output_token_ids=[0] * decodes,
                num_computed_tokens=start,
            )
        )
        counts[str(row)] = count
    return ModelForwardBatch(
        finished_request_ids=leaving, new_requests=requests, num_scheduled_tokens=counts
    )


def _shared_out(total: int, rows: int) -> list[int]:
    return [(total + row) // rows for row in range(rows)]
