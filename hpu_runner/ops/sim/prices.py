"""What a launch or a collective asks of the card, and how many seconds that takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Values = Mapping[str, float]  # the figures of one case
Collective = Literal["all_reduce", "all_gather"]


class Work(NamedTuple):
    """One stage of a recipe. Its arithmetic and its traffic overlap, so the slower one counts."""

    flops: float = 0  # in matrix products
    moved: float = 0  # bytes read and written
    block_bytes: float = 0  # of the cache blocks that the decode op lists
    scores: float = 0  # pairs of a query and a key, times heads
    causal: bool = False
    fp8: bool = False  # of its products


class Cost(NamedTuple):
    """What one launch asks of the card."""

    stages: Sequence[Work]
    workspace: int = 0  # bytes between the stages, beside the scores
    attention_scores: int = 0  # pairs of a query and a key; half of them in causal mode
    mask_plane: int = 0  # bytes in one row of the batch's mask


def product(rows: float, inputs: int, outputs: int, copies: float = 1, itemsize: int = 2) -> Work:
    """[rows, inputs] times [inputs, outputs], with the rows shared among `copies` matrices."""
    # `itemsize` is the matrices'. An FP8 product still reads and writes bfloat16 activations.
    moved = copies * inputs * outputs * itemsize + rows * (inputs + outputs) * max(itemsize, 2)
    return Work(flops=2 * rows * inputs * outputs, moved=moved, fp8=itemsize == 1)


def work_seconds(cost: Cost, card: Values) -> float:
    """Without the fixed cost of a launch."""
    flops = [card[peak] * card["flops_share"] for peak in ("peak_flops", "peak_fp8_flops")]
    bandwidth = card["memory_bandwidth"] * card["memory_share"]
    return sum(
        max(
            max(work.flops / flops[work.fp8], work.scores * card["score_seconds"])
            * (card["causal_share"] if work.causal else 1),
            (work.moved + work.block_bytes * card["block_moves"]) / bandwidth,
        )
        for work in cost.stages
    )


def workspace_bytes(cost: Cost, card: Values) -> int:
    return cost.workspace + int(sum(work.scores for work in cost.stages) * card["score_bytes"])


def collective_seconds(kind: Collective, size: int, ranks: int, nodes: int, card: Values) -> float:
    """`size` is each rank's bytes. Every pair of cards in a node has links of its own.

    A sum sends each peer its share of the values, and then that share of the result. Between
    nodes, each card does the same with its like in the others, over its own outside ports, and for
    its share alone. The two stages are taken not to overlap.
    """
    local = ranks / nodes
    if kind == "all_reduce":
        to_each_peer, outside = 2 * size / local, 2 * size / local * (nodes - 1) / nodes
    else:
        to_each_peer, outside = size * nodes, size * (nodes - 1)
    seconds = card["collective_seconds"]
    if local > 1:
        seconds += to_each_peer / (card["link_bandwidth"] * card["link_share"])
    if nodes > 1:
        seconds += card["node_seconds"] + outside / (card["node_bandwidth"] * card["node_share"])
    return seconds
