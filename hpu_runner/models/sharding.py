"""Which part of a model each rank holds."""

from __future__ import annotations

from dataclasses import dataclass

from hpu_runner.errors import ConfigError
from hpu_runner.ops.groups import Group


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads."""

    count: int
    kv_count: int
    rows: slice  # of the query projection
    kv_rows: slice  # of the key and the value projection


def split_heads(heads: int, kv_heads: int, head_dim: int, group: Group) -> Heads:
    """This rank's heads. With fewer KV heads than ranks, each rank that reads one has a copy."""
    if heads % group.size or (kv_heads % group.size and group.size % kv_heads):
        sizes = [
            str(size)
            for size in range(1, heads + 1)
            if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
        ]
        raise ConfigError(
            f"{heads} attention heads with {kv_heads} KV heads cannot be split over "
            f"{group.size} ranks: tensor_parallel_size can be {', '.join(sizes)}"
        )
    count, kv_count = heads // group.size, max(1, kv_heads // group.size)
    first, first_kv = group.rank * count, group.rank * kv_heads // group.size
    return Heads(
        count,
        kv_count,
        slice(first * head_dim, (first + count) * head_dim),
        slice(first_kv * head_dim, (first_kv + kv_count) * head_dim),
    )


def split_evenly(total: int, what: str, group: Group) -> slice:
    """This rank's run of `total` things. Runs differ in length by one at most."""
    if total < group.size:
        raise ConfigError(f"{total} {what} cannot be split over {group.size} ranks")
    return slice(group.rank * total // group.size, (group.rank + 1) * total // group.size)


def split_vocabulary(vocab_size: int, group: Group) -> slice:
    """This rank's tokens. Runs are of one length, so the last may reach past the vocabulary."""
    rows = -(-vocab_size // group.size)
    return slice(group.rank * rows, (group.rank + 1) * rows)
