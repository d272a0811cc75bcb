"""Replays a file of requests as they might arrive, and times each one."""

from __future__ import annotations

import io
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from hpu_runner.cli.bench_figures import percentiles_ms, setup_of
from hpu_runner.cli.jsonl import Line, read_jsonl
from hpu_runner.cli.request_lines import REQUEST_KEYS, to_request
from hpu_runner.cli.start import engine_for
from hpu_runner.config import RunnerConfig
from hpu_runner.engine.engine import Engine
from hpu_runner.engine.intake import Prompt
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams


@dataclass
class _Timed:
    """Times are seconds from the start of the replay."""

    line: Line
    prompt: Prompt
    params: SamplingParams
    arrival: float = 0.0
    first_token: float | None = None
    end: float = 0.0
    tokens: int = 0  # of all its answers
    succeeded: bool = False

    @property
    def streams(self) -> bool:
        """If not, all its tokens come at its end."""
        return self.params.n is None and self.params.num_beams == 1


def bench_workload(
    config: RunnerConfig, flags: SamplingParams, file: io.BufferedIOBase, *, rate: float, chat: bool
) -> dict[str, Any]:
    requests, total = _read(
        file, partial(to_request, flags=flags, chat=chat, loras=config.lora_modules)
    )
    if not requests:
        raise RequestError("the workload has no request that can run")
    gaps = np.random.default_rng(0).exponential(1 / rate, len(requests))  # a Poisson process
    for request, arrival in zip(requests, (gaps.cumsum() - gaps[0]).tolist(), strict=True):
        request.arrival = arrival

    with engine_for("generate", config) as engine:
        engine.generate([[0]], SamplingParams(max_tokens=4, ignore_eos=True))  # pages weights in
        before, busy = engine.stats(), engine.device_seconds
        seconds, idle = _replay(engine, requests)
        after, busy = engine.stats(), engine.device_seconds - busy
        used = engine.config

    done = [request for request in requests if request.succeeded]
    output_tokens = sum(request.tokens for request in done)
    waits = [(request, request.first_token or 0.0) for request in done if request.streams]
    return {
        **setup_of(used),
        "request_rate": rate if np.isfinite(rate) else None,
        "requests": total,
        "failed": total - len(done),
        "duration_s": seconds,
        "output_tokens": output_tokens,
        "requests_per_s": len(done) / seconds,
        "output_tokens_per_s": output_tokens / seconds,
        "ttft_ms": percentiles_ms([first - r.arrival for r, first in waits]),
        "tpot_ms": percentiles_ms([(r.end - t) / (r.tokens - 1) for r, t in waits if r.tokens > 1]),
        "latency_ms": percentiles_ms([request.end - request.arrival for request in done]),
        **{key: after[key] - before[key] for key in ("preemptions", "prefix_cache_hit_tokens")},
        "host_overhead_fraction": 1 - busy / (seconds - idle),
    }


def _read(
    file: io.BufferedIOBase, parse: Callable[[Line], tuple[Prompt, SamplingParams]]
) -> tuple[list[_Timed], int]:
    requests, total = [], 0
    for line in filter(None, read_jsonl(file, REQUEST_KEYS)):
        total += 1
        try:
            requests.append(_Timed(line, *parse(line)))
        except RequestError as error:
            line.report(error.reason)
    return requests, total


def _replay(engine: Engine, requests: list[_Timed]) -> tuple[float, float]:
    """Returns how long it took, and for how much of that there was no request."""
    start, idle, ended = time.perf_counter(), 0.0, 0

    def clock() -> float:
        return time.perf_counter() - start

    def arrivals() -> Iterator[Prompt | None]:
        nonlocal idle
        for sent, request in enumerate(requests):
            while (now := clock()) < request.arrival:
                if ended < sent:
                    yield None
                else:
                    time.sleep(request.arrival - now)
                    idle += clock() - now
            yield request.prompt

    deltas = engine.stream(arrivals(), [request.params for request in requests])
    bar = tqdm(total=len(requests), unit="request", delay=1, leave=False, disable=None)
    with closing(deltas), bar:
        for delta in deltas:
            request = requests[delta.index]
            request.end = clock()
            if request.first_token is None:
                request.first_token = request.end
            if delta.result is None:
                continue
            ended += 1
            bar.update()
            if delta.result.error is None:
                answers = delta.result.choices or [delta.result]
                request.tokens = sum(len(answer.token_ids) for answer in answers)
                request.succeeded = True
            else:
                request.line.report(delta.result.error)
    return clock(), idle
