"""Routed experts, as the mixtures of experts all store and split them."""

from __future__ import annotations

from hpu_runner.models.sharding import split_evenly
from hpu_runner.models.weight_reader import WeightReader
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import ExpertsSpec, MlpSpec, Weights


def check_routing(count: int, top_k: int, activation: str) -> None:
    if top_k > count:
        raise ValueError(f"each token is to use {top_k} experts, but there are {count}")
    if activation != "silu":
        raise ValueError("experts with a hidden_act other than silu are not implemented")


def split_experts(ranks: Ranks, count: int, width: int) -> tuple[range, slice]:
    """This rank's experts, and its units of each: some experts whole, or a slice of all."""
    if ranks.expert_parallel:
        return range(count)[split_evenly(count, "experts", ranks.world)], slice(0, width)
    return range(count), split_evenly(width, "expert units", ranks.tensor)


def read_experts(
    read: WeightReader,
    ranks: Ranks,
    name: str,
    *,
    count: int,
    width: int,
    hidden: int,
    top_k: int,
    normalize: bool,
    routing_bias: Weights | None = None,
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> ExpertsSpec:
    """This rank's experts. Where each is stored on its own, `projections` names its matrices."""
    held, units = split_experts(ranks, count, width)

    def separate(index: int) -> MlpSpec:
        gate, up, down = (f"{name}.experts.{index}.{part}" for part in projections)
        return MlpSpec(
            gate=read.linear(gate, width, hidden, rows=units),
            up=read.linear(up, width, hidden, rows=units),
            down=read.summed_linear(down, hidden, width, columns=units),
        )

    def stacked(index: int) -> MlpSpec:
        gate_up = f"{name}.experts.gate_up_proj", 2 * width, hidden
        down, expert = (f"{name}.experts.down_proj", hidden, width), (index, count)
        up_units = slice(width + units.start, width + units.stop)
        return MlpSpec(
            gate=read.matrix(*gate_up, rows=units, expert=expert),
            up=read.matrix(*gate_up, rows=up_units, expert=expert),
            down=read.matrix(*down, columns=units, expert=expert),
        )

    expert = stacked if f"{name}.experts.gate_up_proj" in read else separate
    return ExpertsSpec(
        router=read.floats(f"{name}.gate.weight", count, hidden),
        experts=[expert(index) for index in held],
        first_expert=held.start,
        top_k=top_k,
        normalize=normalize,
        routing_bias=routing_bias,
    )
