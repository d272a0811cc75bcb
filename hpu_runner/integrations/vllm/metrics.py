"""The runner's counters, on their way from the worker to the server's /metrics.

vLLM's statistics have no room for a worker's own. So each increase travels among the requests'
outputs, as that of a request that no client has, which vLLM passes over.
"""

from __future__ import annotations

import functools

from prometheus_client import Counter
from vllm.v1.engine import EngineCoreOutput

from hpu_runner import ModelRunner

_CARRIER = "hpu-runner:counters"
_STAGE = "stage_seconds"
_MEANINGS = {
    "steps": "Steps that the runner ran.",
    "mixed_steps": "Steps with both prompt chunks and generated tokens.",
    "scheduled_tokens": "Tokens that steps ran for requests.",
    "padded_tokens": "Tokens of padding that steps ran beside those.",
    "missed_shapes": "Steps that had to compile a shape which warmup missed.",
    "draft_tokens": "Draft tokens that were verified.",
    "accepted_tokens": "Draft tokens that were accepted.",
    _STAGE: "The host's time in each stage of a step.",
}

Counts = dict[str, float]  # by name; a stage's is "stage_seconds:STAGE"


def counts_of(runner: ModelRunner) -> Counts:
    counts = {name: count for name, count in runner.stats().items() if name in _MEANINGS}
    counts["missed_shapes"] = runner.missed_shapes
    return counts | {f"{_STAGE}:{stage}": spent for stage, spent in runner.stage_seconds.items()}


def carrier(totals: Counts, sent: Counts) -> EngineCoreOutput:
    """Increases add up, whichever of several API servers each one reaches."""
    increases = {name: total - sent.get(name, 0) for name, total in totals.items()}
    return EngineCoreOutput(_CARRIER, [], kv_transfer_params=increases)


def record(output: EngineCoreOutput) -> None:
    """Add what `output` carries, if anything, to this process's metrics."""
    if output.request_id == _CARRIER:
        for name, increase in output.kv_transfer_params.items():
            _counter(name).inc(increase)


@functools.cache
def _counter(key: str) -> Counter:
    name, _, stage = key.partition(":")
    return _family(name).labels(stage) if stage else _family(name)


@functools.cache
def _family(name: str) -> Counter:
    return Counter(f"hpu_runner:{name}", _MEANINGS[name], ["stage"] if name == _STAGE else [])
