"""Serves a workload on a dry runner with the engine's scheduler, and reads the card's timeline.

Every time here is [3] seconds: central, optimistic, pessimistic.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from hpu_runner.engine.block_pool import BlockPool
from hpu_runner.engine.loop import StepLoop
from hpu_runner.engine.ranks.replicas import Replicas
from hpu_runner.engine.ranks.solo import Solo
from hpu_runner.engine.scheduler import Scheduler
from hpu_runner.engine.task import Task, TokenRun
from hpu_runner.errors import RunnerError
from hpu_runner.estimate.workload import Workload
from hpu_runner.model_runner.adapters import BLANK
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request
from hpu_runner.model_runner.dry import DryRunner
from hpu_runner.model_runner.retention import Retention
from hpu_runner.model_runner.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_runner.ops.sim.arrays import Array

# A phase of more steps than these is run in part, and the rest is taken to go at the same pace.
_PREFILL_STEPS = 128
_DECODE_STEPS = 128
_STRETCHES = 16  # of a longer answer, evenly spread, with a timed step in each


@dataclass(frozen=True)
class Speed:
    """Each figure is [3]. Those of decoding are None if no token follows the first."""

    prefill_tokens_per_s: Array
    decode_tokens_per_s: Array | None
    ttft_ms: Array  # the mean, with the wait for a turn
    tpot_ms: Array | None
    total_s: Array


@dataclass(frozen=True)
class _Wave:
    """Requests that run together."""

    prefill: Array
    mean_first_token: Array
    decode_step: Array


class _Timed(Task):
    """A request whose first `known` positions are in the cache. It notes when its tokens come."""

    def __init__(
        self, runner: DryRunner, pool: BlockPool, prompt: int, known: int, tokens: int
    ) -> None:
        ids = [0] * prompt
        ids[-1] = runner.model_info.decoder_start_token_id or 0
        answered = max(known + 1 - prompt, 0)
        lora = BLANK if runner.config.max_loras else None  # any adapter costs the card the same
        params = SamplingParams(max_tokens=answered + tokens, ignore_eos=True, lora=lora)
        length = prompt + (answered + tokens) * (runner.model_info.job == "generate")
        super().__init__(Request("", ids, params), length)
        self.runs[0].tokens += [0] * answered
        self.times: list[Array] = []
        self._card, self._pool, self._known = runner.card, pool, known

    def resume(self, computed: int) -> None:
        [run] = self.runs
        while run.blocks.room < self._known:  # under a window, blocks come as the context grows
            run.blocks.slide(self._pool, run.blocks.room)
            run.blocks.grow(self._pool, 1)
        run.computed = self._known

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        if runner_id in output.errors:
            raise RunnerError(output.errors[runner_id])
        ended = runner_id in output.finish_reasons
        run.tokens += sampled
        if sampled or ended:
            self.times.append(self._card.times().host_clock)
        return [] if ended else None


def requests_at_once(runner: DryRunner, workload: Workload) -> int:
    """How many of these requests one replica has slots, token budget and blocks for."""
    config = runner.config
    assert config.num_blocks and config.block_size
    retention = Retention(config.block_size, runner.cache_windows)
    each = retention.blocks_for(workload.length)
    # The last to be admitted needs room for a chunk beside its windows.
    chunk = retention.blocks_for(workload.length, config.max_num_batched_tokens) - each
    by_cache = max(config.num_blocks - chunk, min(each, config.num_blocks)) // each
    return min(config.max_num_seqs, config.max_num_batched_tokens, by_cache)


def serve(runner: DryRunner, workload: Workload) -> Speed:
    """Requests go in waves of as many as fit. A wave's prompts run first, and then it decodes."""
    assert runner.config.max_model_len
    batch = -(-workload.batch // runner.config.data_parallel_size)  # each replica's
    # As in `bench`, these follow the first token. A request ends at `max_model_len`.
    room = runner.config.max_model_len - workload.first_answer_position - 1
    steps = max(min(workload.new_tokens, room), 0)
    size = min(requests_at_once(runner, workload), batch) if steps else batch

    total, prefill, waits, step_sum = np.zeros((4, 3))
    for count, rows in ((batch // size, size), (1, batch % size)):
        if rows:
            wave = _run_wave(runner, workload, rows, steps)
            seconds = wave.prefill + steps * wave.decode_step
            waits += count * rows * (total + (count - 1) / 2 * seconds + wave.mean_first_token)
            total += count * seconds
            prefill += count * wave.prefill
            step_sum += count * rows * wave.decode_step
    return Speed(
        prefill_tokens_per_s=workload.batch * workload.prompt_len / prefill,
        decode_tokens_per_s=workload.batch * steps / (total - prefill) if steps else None,
        ttft_ms=1000 * waits / batch,
        tpot_ms=1000 * step_sum / batch if steps else None,
        total_s=total,
    )


def _run_wave(runner: DryRunner, workload: Workload, rows: int, steps: int) -> _Wave:
    config, prompt = runner.config, workload.first_answer_position
    in_a_step = min(config.max_num_batched_tokens / workload.prompt_len, config.max_num_seqs)
    run = min(rows, max(int(_PREFILL_STEPS * in_a_step), 1), 1 << 14)
    firsts = _run(runner, run, prompt, workload.cached_len, 1)[:, 0]
    prefill = firsts[-1] * rows / run
    # Those that were not run get their tokens evenly between the last that was and the end.
    later = (rows - run) * (firsts[-1] + prefill) / 2 + (prefill - firsts[-1]) / 2
    mean_first = (firsts.sum(axis=0) + later) / rows
    return _Wave(prefill, mean_first, _decode_step(runner, prompt, rows, steps))


def _decode_step(runner: DryRunner, prompt: int, rows: int, steps: int) -> Array:
    """The mean time between two tokens."""
    if not steps:
        return np.zeros(3)

    def stretch(answered: int, length: int) -> Array:
        times = _run(runner, rows, prompt, prompt + answered, length)[-1]
        return np.array(np.diff(times, axis=0, prepend=0))

    if steps <= _DECODE_STEPS:
        return np.array(stretch(0, steps).mean(axis=0))
    # With overlap, a stretch's first step is slow and its last is quick.
    middles = (np.arange(_STRETCHES) + 0.5) * steps / _STRETCHES
    return np.array(np.mean([stretch(int(at) - 1, 3)[1] for at in middles], axis=0))


def _run(runner: DryRunner, count: int, prompt: int, known: int, tokens: int) -> Array:
    """Serves `count` like requests. Returns [count, tokens, 3] how long each token took to come."""
    config = runner.config
    assert config.num_blocks and config.block_size
    pool = BlockPool(config.num_blocks, config.block_size, windows=runner.cache_windows)
    scheduler = Scheduler(
        pool,
        max_num_seqs=config.max_num_seqs,
        token_budget=config.max_num_batched_tokens,
        prefix_caching=False,  # all the prompts are zeros
        whole_prompts=runner.model_info.has_source,
    )
    tasks = [_Timed(runner, pool, prompt, known, tokens) for _ in range(count)]
    began = runner.card.times().elapsed
    for _ in StepLoop(Solo(runner), Replicas([scheduler])).run(tasks):
        pass
    return np.subtract([task.times for task in tasks], began)
