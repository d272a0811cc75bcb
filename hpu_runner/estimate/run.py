"""One estimate, in order: is there room, what does warmup take, and how fast is the workload?"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.estimate.report import Estimate, Started
from hpu_runner.estimate.serving import requests_at_once, serve
from hpu_runner.estimate.workload import Workload, config_for, make_workload, tokens_needed
from hpu_runner.model_runner import remedies, sizing
from hpu_runner.model_runner.cache_shape import CacheShape, first_rank
from hpu_runner.model_runner.dry import DryRunner, dry_backend, dry_runner
from hpu_runner.model_runner.remedies import Remedy, Room
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.config_only import ConfigOnlyCheckpoint
from hpu_runner.ops.hpu.options import check_options
from hpu_runner.ops.registry import ON_A_CARD
from hpu_runner.ops.sim.figures import Figures

_GIB = 2**30


def estimate(config: RunnerConfig, figures: Figures, **sizes: int) -> Estimate:
    """`sizes` are those of a `Workload`. What is wrong whatever the memory is an error."""
    if config.backend not in ("auto", *ON_A_CARD):
        raise ConfigError(f"estimate is for a Gaudi; `hpu-runner bench` measures {config.backend}")
    if config.speculative_method or config.speculative_model:
        raise ConfigError("estimate cannot tell how many drafts are accepted: turn them off")
    checkpoint = ConfigOnlyCheckpoint.open(config.model, config.revision)
    workload = make_workload(config, checkpoint.info, **sizes)
    model, config = config.model, config.replace(backend="sim", device_id=0)
    config = config_for(workload, _on_enough_nodes(config), checkpoint.info)
    config = config.replace(model=checkpoint.folder, revision=None)  # to ask the hub only once
    check_options(sizing.backend_options(config, 0))
    backend = dry_backend(sizing.backend_options(config, 0))
    cache = CacheShape(checkpoint, table_per_group=True)
    room = functools.cache(remedies.room_on_card(cache, dry_backend))
    result = Estimate(
        model=model,
        config=config,
        workload=workload,
        figures=figures,
        weights_gib=sizing.weight_bytes(checkpoint, first_rank(config), backend) / _GIB,
        card_gib=backend.card.memory_total / _GIB,
        retention=cache.retention(config),
        cards=_room_by_cards(config, checkpoint, room),
    )
    if problem := _lack_of_room(result, room(config)):
        found = _remedies(config, cache, workload, room)
        return replace(result, problem=problem, remedies=found)

    try:
        with closing(dry_runner(config, figures)) as runner:
            return replace(
                result, started=_started(runner, workload), speed=serve(runner, workload)
            )
    except sizing.NoRoomError:  # a `num_blocks` that is given may take more than the cache's share
        problem = f"there is no room for {config.num_blocks:,} KV blocks"
        fewer: list[Remedy] = [{"num_blocks": room(config)}, {"num_blocks": None}]
        return replace(result, problem=problem, remedies=fewer)
    except DeviceError as error:
        problem = str(error).partition(": ")[0]  # what follows is advice that was not tried
    remedies.empty_card()

    def room_after_warmup(other: RunnerConfig) -> int:
        if blocks := room(other):
            with suppress(DeviceError):
                dry_runner(other.replace(num_blocks=None), figures).close()
                return blocks
            remedies.empty_card()
        return 0

    found = _remedies(config, cache, workload, functools.cache(room_after_warmup))
    return replace(result, problem=problem, remedies=found)


def _on_enough_nodes(config: RunnerConfig) -> RunnerConfig:
    """Unless more are asked for, the fewest machines that hold its cards in equal shares."""
    cards = config.tensor_parallel_size * config.data_parallel_size
    least = max(config.nnodes, math.ceil(cards / remedies.CARDS_IN_A_MACHINE))
    return config.replace(nnodes=next(n for n in range(least, cards + 1) if cards % n == 0))


def _room_by_cards(config: RunnerConfig, checkpoint: Checkpoint, room: Room) -> dict[int, int]:
    """The KV blocks that fit, for each number of cards that the model can be split over."""
    data, single = config.data_parallel_size, config.replace(nnodes=1)

    def rooms(layouts: Iterable[RunnerConfig]) -> Iterator[tuple[int, int]]:
        for other in layouts:
            try:
                checkpoint.cache_layout(first_rank(other))
            except ConfigError:
                continue
            yield other.tensor_parallel_size * data, room(other)

    sizes = range(1, remedies.CARDS_IN_A_MACHINE // data + 1)
    blocks = dict(rooms([*(single.replace(tensor_parallel_size=size) for size in sizes), config]))
    if config.nnodes > 1 or not any(blocks.values()):
        blocks |= rooms(config.replace(**more) for more in remedies.more_nodes(single))
    return dict(sorted(blocks.items()))


def _lack_of_room(result: Estimate, room: int) -> str | None:
    config = result.config
    needed = result.retention.blocks_for(result.workload.length)
    if result.weights_gib > result.card_gib:
        return "the weights are larger than the memory"
    if not room:
        return "the weights and a step of these limits leave no room for a KV cache"
    if needed > (blocks := config.num_blocks or room):
        return f"one request needs {needed:,} KV blocks, and the cache has {blocks:,}"
    return None


def _remedies(
    config: RunnerConfig, cache: CacheShape, workload: Workload, room: Room
) -> list[Remedy]:
    lowest, info = dict(remedies.LOWEST_LIMITS), cache.checkpoint.info
    lowest["max_model_len"] = max(lowest["max_model_len"], tokens_needed(workload, info))
    if info.has_source:
        lowest["max_num_batched_tokens"] = workload.first_answer_position
    return remedies.find_remedies(config, cache, room, lowest)


def _started(runner: DryRunner, workload: Workload) -> Started:
    blocks = runner.config.num_blocks
    assert blocks
    return Started(
        num_blocks=blocks,
        cache_gib=blocks * runner.block_bytes / _GIB,
        buckets=len(runner.buckets.warmup_shapes()),
        recipes=runner.card.counters()["recipes"],
        warmup_s=runner.card.times().elapsed,
        requests_at_once=requests_at_once(runner, workload) * runner.config.data_parallel_size,
    )
