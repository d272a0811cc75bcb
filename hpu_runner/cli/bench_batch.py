"""Measures one batch of random prompts: the time to their first tokens, and the steps after."""

from __future__ import annotations

import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from hpu_runner.cli.bench_figures import percentiles_ms, setup_of
from hpu_runner.cli.start import engine_for
from hpu_runner.config import RunnerConfig
from hpu_runner.engine.engine import Engine
from hpu_runner.errors import ConfigError
from hpu_runner.model_runner.cache_shape import CacheShape
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.checkpoint import Checkpoint

_MAX_DEFAULT_BUDGET = 8192
_WARMUP_STEPS = 4


@dataclass
class _Run:
    """The times of one run of the batch."""

    first_tokens: list[float]  # seconds from the start, by request
    steps: list[float]  # seconds that each decode step took
    host_share: float  # of the decode steps; of the prefill if there are none


def bench_batch(
    config: RunnerConfig,
    params: SamplingParams,
    *,
    batch: int,
    prompt_len: int,
    new_tokens: int,
    repeat: int,
) -> dict[str, Any]:
    checkpoint = Checkpoint.open(config.model, config.revision)
    info = checkpoint.info
    info.require("generate", config.model)
    if config.speculative_method or config.speculative_model:
        raise ConfigError("drafts need real text: time speculation with --workload")
    length = prompt_len + (info.decoder_start_token_id is not None)
    if length + 1 + new_tokens > info.max_positions:
        raise ConfigError(
            f"--prompt-len and --new-tokens come to {length + 1 + new_tokens} tokens with the "
            f"first, and {config.model} has only {info.max_positions} positions"
        )
    config, head_start = _fit_limits(config, batch, length, new_tokens)
    random = np.random.default_rng(0)
    # No two prompts start alike, for as long as the vocabulary lasts.
    firsts = np.resize(random.permutation(info.vocab_size), (1 + repeat, batch))

    def run(number: int, steps: int) -> _Run:
        prompts = random.integers(info.vocab_size, size=(batch, prompt_len))
        prompts[:, 0] = firsts[number]
        own = params.replace(max_tokens=1 + steps + head_start, ignore_eos=True)
        return _measure(engine, prompts.tolist(), own, steps)

    with engine_for("generate", config) as engine:
        _check_cache(engine.config, checkpoint, batch, length + new_tokens + head_start)
        run(0, min(new_tokens, _WARMUP_STEPS))
        numbers = tqdm(range(1, 1 + repeat), unit="run", delay=1, leave=False, disable=None)
        runs = [run(number, new_tokens) for number in numbers]
        used = engine.config

    prefill = min(runs, key=lambda run: max(run.first_tokens))
    decode = min(runs, key=lambda run: sum(run.steps)) if new_tokens else prefill
    prefill_s, decode_s = max(prefill.first_tokens), sum(decode.steps)
    return {
        **setup_of(used),
        "batch": batch,
        "prompt_len": prompt_len,
        "new_tokens": new_tokens,
        "max_num_batched_tokens": used.max_num_batched_tokens,
        "repeat": repeat,
        "prefill_tokens_per_s": batch * prompt_len / prefill_s,
        "decode_tokens_per_s": batch * new_tokens / decode_s if new_tokens else None,
        "total_tokens_per_s": batch * (prompt_len + new_tokens) / (prefill_s + decode_s),
        "ttft_ms": percentiles_ms([time for run in runs for time in run.first_tokens]),
        "tpot_ms": percentiles_ms([time for run in runs for time in run.steps]),
        "host_overhead_fraction": decode.host_share,
    }


def _fit_limits(
    config: RunnerConfig, batch: int, prompt_len: int, new_tokens: int
) -> tuple[RunnerConfig, int]:
    """Also returns how many tokens a request may gain while the others still prefill."""
    budget = config.max_num_batched_tokens
    if "max_num_batched_tokens" not in config.model_fields_set:
        budget = max(budget, min(batch * prompt_len, _MAX_DEFAULT_BUDGET))
    head_start = 0
    if batch > 1 and budget < batch * prompt_len:
        budget = max(budget, 2 * batch)
        head_start = -(-batch * prompt_len // (budget - batch))
    return config.replace(
        max_num_batched_tokens=budget,
        max_num_seqs=max(config.max_num_seqs, batch),
        max_model_len=max(config.max_model_len or 0, prompt_len + 1 + new_tokens + head_start),
    ), head_start


def _check_cache(config: RunnerConfig, checkpoint: Checkpoint, batch: int, positions: int) -> None:
    assert config.num_blocks is not None
    retention = CacheShape(checkpoint, table_per_group=True).retention(config)
    needed = (batch - 1) * retention.blocks_for(positions)
    needed += retention.blocks_for(positions, config.max_num_batched_tokens)
    if needed > config.num_blocks:
        raise ConfigError(
            f"this batch needs {needed} KV blocks at once, and only {config.num_blocks} exist"
        )


def _measure(engine: Engine, prompts: list[list[int]], params: SamplingParams, steps: int) -> _Run:
    """The last request is the last to get its first token, so its tokens mark the steps."""
    first_tokens: dict[int, float] = {}
    marks, busy = [time.perf_counter()], [engine.device_seconds]
    with closing(engine.stream(prompts, params)) as deltas:
        for delta in deltas:
            now = time.perf_counter()
            if delta.result is not None and delta.result.error is not None:
                raise ConfigError(f"the batch cannot run: {delta.result.error}")
            first_tokens.setdefault(delta.index, now - marks[0])
            if delta.index == len(prompts) - 1:
                marks.append(now)
                busy.append(engine.device_seconds)
                if len(marks) == 2 + steps:
                    break
            if delta.result is not None and len(delta.result.token_ids) < params.max_tokens:
                raise ConfigError("a request stopped early; leave out the stops and constraints")
    since = 1 if steps else 0
    host_share = 1 - (busy[-1] - busy[since]) / (marks[-1] - marks[since])
    return _Run(list(first_tokens.values()), np.diff(marks[1:]).tolist(), host_share)
