"""When a model does not fit: find the changes of settings that make it fit, by trying them."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.model_runner import sizing
from hpu_runner.model_runner.cache_shape import CacheShape, first_rank
from hpu_runner.models.config_only import ConfigOnlyCheckpoint
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.registry import ON_A_CARD

CARDS_IN_A_MACHINE = 8  # a Gaudi server's
MOST_NODES = 4  # that are tried
LOWEST_LIMITS: Mapping[str, int] = {
    "max_model_len": 128,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 64,
}

Remedy = dict[str, Any]  # settings to change, all together
Room = Callable[[RunnerConfig], int]  # the KV blocks that fit under a resolved config


def room_on_card(
    cache: CacheShape, create_backend: Callable[[BackendOptions], Backend], rank: int = 0
) -> Room:
    """Loads a rank without the weights' values, as start-up would. The card must be empty."""
    checkpoint = cache.checkpoint
    if not isinstance(checkpoint, ConfigOnlyCheckpoint):
        checkpoint = ConfigOnlyCheckpoint(checkpoint.folder)

    def load(config: RunnerConfig) -> int:
        from hpu_runner.models.loader import load_model

        backend, ranks = create_backend(sizing.backend_options(config, rank)), first_rank(config)
        block_bytes = backend.block_bytes(cache.layout(config))
        sizing.check_weights_fit(checkpoint, ranks, backend)
        _held = load_model(checkpoint, backend, ranks, table_per_group=cache.table_per_group)
        return sizing.most_blocks(backend.options.limits, block_bytes, backend.free_memory())

    def room(config: RunnerConfig) -> int:
        try:
            cache.layout(config)
        except ConfigError:  # the model cannot be split over these ranks
            return 0
        try:
            return load(config)
        except (sizing.NoRoomError, MemoryError, OSError):  # Paddle's error for a full card
            return 0
        finally:
            empty_card()

    return room


def room_on_host(cache: CacheShape, backend: Backend, ranks: Ranks, *, loaded: bool) -> Room:
    """From sizes, since the host cannot load weights without their values."""

    def size(holder: Backend) -> int:
        return sizing.weight_bytes(cache.checkpoint, ranks, holder)

    def room(config: RunnerConfig) -> int:
        other = copy.copy(backend)
        other.options = options = sizing.backend_options(config, ranks.world.rank)
        free = other.free_memory() + loaded * size(backend)
        # What a step needs is known only after loading. Until then it gets a share.
        free = free if loaded else sizing.cache_budget(free)
        block_bytes = other.block_bytes(cache.layout(config))
        return sizing.most_blocks(options.limits, block_bytes, free - size(other))

    return room


def empty_card() -> None:
    """Give back what nothing holds any more, which Paddle would keep."""
    import paddle

    gc.collect()
    paddle.device.empty_cache()


def find_remedies(
    config: RunnerConfig, cache: CacheShape, room: Room, lowest: Mapping[str, int] = LOWEST_LIMITS
) -> list[Remedy]:
    """Each leaves room for a request of `max_model_len`. No limit goes below `lowest`."""

    def works(changes: Remedy) -> bool:
        changed = config.replace(**changes)
        blocks = room(changed)  # 0 for ranks that the model cannot be split over
        return blocks > 0 and blocks >= cache.blocks_at_full_length(changed)

    def lowered(beside: Remedy) -> Remedy | None:
        # A saved plan is for one set of limits.
        return None if config.bucket_plan else _lower_limits(config, beside, works, lowest)

    def with_cache(changes: Remedy) -> Remedy:
        changed = config.replace(**changes)
        needed = cache.blocks_at_full_length(changed)
        if config.num_blocks is None or needed <= config.num_blocks <= room(changed):
            return changes
        return changes | {"num_blocks": None}

    if config.num_blocks is not None and works({}):
        return [{"num_blocks": None}]
    ways = _ways_to_shrink(config)
    found = [next(filter(works, way), None) for way in ways] + [lowered({})]
    if not any(found):
        combined = (lowered(changes) for way in ways for changes in reversed(way))
        found = [next(filter(None, combined), None)]
    if not any(found) and config.backend in ON_A_CARD:
        larger = (more if works(more) else lowered(more) for more in more_nodes(config))
        found = [next(filter(None, larger), None)]
    return [with_cache(remedy) for remedy in found if remedy]


def more_nodes(config: RunnerConfig) -> list[Remedy]:
    """The layouts that fill more machines than `config` has."""
    data = config.data_parallel_size
    return [
        {"tensor_parallel_size": nodes * CARDS_IN_A_MACHINE // data, "nnodes": nodes}
        for nodes in range(config.nnodes + 1, MOST_NODES + 1)
        if nodes * CARDS_IN_A_MACHINE % data == 0
    ]


def _ways_to_shrink(config: RunnerConfig) -> list[list[Remedy]]:
    """What makes a rank's weights smaller on this back end. Each list starts with its mildest."""
    if config.backend in ON_A_CARD:
        data, nodes = config.data_parallel_size, config.nnodes
        sizes = range(config.tensor_parallel_size + 1, CARDS_IN_A_MACHINE * nodes // data + 1)
        return [[{"tensor_parallel_size": size} for size in sizes if size * data % nodes == 0]]
    if config.backend != "cpu":  # `reference` holds float32, whatever the dtype
        return []
    # More ranks would share the same memory.
    narrow: Remedy = {} if config.dtype == "bfloat16" else {"dtype": "bfloat16"}
    ways = [[narrow]] if narrow else []
    if not config.quantization:
        widths: list[Remedy] = [{"quantization": "int8"}, {"quantization": "int4"}]
        ways.append([way for width in widths for way in (width, narrow | width)])
    return ways


def _lower_limits(
    config: RunnerConfig, beside: Remedy, works: Callable[[Remedy], bool], lowest: Mapping[str, int]
) -> Remedy | None:
    """Halves all the limits until they fit, and then gives back each that can be spared."""
    given = {key: getattr(config, key) for key in lowest}
    floor = {key: min(lowest[key], value) for key, value in given.items()}
    if not works(beside | floor):
        return None
    limits = given
    while not works(beside | limits):
        limits = {key: max(value // 2, floor[key]) for key, value in limits.items()}
    for key, value in given.items():
        if limits[key] != value and works(beside | limits | {key: value}):
            limits = limits | {key: value}
    return beside | {key: value for key, value in limits.items() if value != given[key]}


def advise(config: RunnerConfig, remedies: Sequence[Remedy]) -> str:
    """A sentence for an error."""
    if remedies:
        return f"It fits with {'; or with '.join(map(_spelled, remedies))}"
    if config.backend in ON_A_CARD:
        return no_room_on_cards(config)
    return "No setting makes it fit: it needs more free memory"


def no_room_on_cards(config: RunnerConfig) -> str:
    nodes = max(config.nnodes, MOST_NODES)
    return f"No setting makes it fit on up to {nodes} machines of {CARDS_IN_A_MACHINE} cards"


def _spelled(remedy: Remedy) -> str:
    return " and ".join(f"{key} {value or 'unset'}" for key, value in remedy.items())
