"""What is published of a Gaudi 2, and what the simulator assumes of it. Nothing was measured."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from hpu_runner import environment
from hpu_runner.errors import ConfigError

FILE_VERSION = 1  # of a file of measured figures
CASES = ("central", "optimistic", "pessimistic")  # the order of every triple of times

# Limits, which hold in every case.
CARD_MEMORY = int(94.62 * 2**30)  # published: what Synapse offers of the card's 96 GiB
MASK_PLANE_LIMIT = 2**31  # published, for Gaudi 3: a mask of so many bytes a row gives NaN
TENSORS_IN_A_LAUNCH = 1024  # the length of an array in the vendor's plugin
RECIPE_CACHE_SIZE = 10240  # the plugin's default
SMALLEST_GATHER = 256  # published: bandwidth falls sharply for pieces of fewer bytes


class Figure(NamedTuple):
    """One number about the card, in each of the three cases, and where it comes from."""

    central: float
    optimistic: float
    pessimistic: float
    source: Literal["published", "assumed", "measured"]
    meaning: str


Figures = dict[str, Figure]


def _published(value: float, meaning: str) -> Figure:
    return Figure(value, value, value, "published", meaning)


def _assumed(central: float, optimistic: float, pessimistic: float, meaning: str) -> Figure:
    return Figure(central, optimistic, pessimistic, "assumed", meaning)


GAUDI2: Figures = {
    "peak_flops": _published(432e12, "bfloat16 operations a second in matrix products"),
    "peak_fp8_flops": _published(865e12, "FP8 operations a second in matrix products"),
    "memory_bandwidth": _published(2.45e12, "bytes a second to and from the card's memory"),
    "link_bandwidth": _published(37.5e9, "bytes a second each way between two cards: 3 x 100 Gb"),
    "node_bandwidth": _published(37.5e9, "bytes a second each way from a card to all other nodes"),
    "flops_share": _assumed(0.85, 0.9, 0.75, "of the peak, reached by a matrix product"),
    # benchmarks/simulator_fit.py checks this one against a published measurement.
    "memory_share": _assumed(0.8, 0.85, 0.75, "of the memory's bandwidth, reached by an op"),
    "link_share": _assumed(0.8, 0.9, 0.6, "of a link's bandwidth, reached by a collective"),
    "node_share": _assumed(0.7, 0.9, 0.4, "of `node_bandwidth`, reached by a collective"),
    "score_seconds": _assumed(3e-12, 1.3e-12, 5e-12, "for one head's score of a query and a key"),
    "causal_share": _assumed(0.6, 0.5, 1, "of the time of attention under a mask, in causal mode"),
    "block_moves": _assumed(2, 1, 3, "times that the decode op moves each block of its list"),
    "score_bytes": _assumed(2, 2, 4, "of workspace for one head's score"),
    "launch_seconds": _assumed(10e-6, 5e-6, 30e-6, "of the card for a launch, beside its work"),
    "queue_seconds": _assumed(10e-6, 5e-6, 30e-6, "of the plugin's launch thread for a launch"),
    "call_seconds": _assumed(20e-6, 10e-6, 40e-6, "of the host for a launch, copy or collective"),
    "wake_seconds": _assumed(50e-6, 20e-6, 150e-6, "from the end of a wait until the host goes on"),
    "copy_seconds": _assumed(10e-6, 5e-6, 30e-6, "for an upload or download, beside its bytes"),
    "copy_bandwidth": _assumed(12e9, 16e9, 8e9, "bytes a second between the host and the card"),
    "collective_seconds": _assumed(30e-6, 15e-6, 100e-6, "for a collective, beside its bytes"),
    "node_seconds": _assumed(30e-6, 10e-6, 100e-6, "more for a collective that spans nodes"),
    "compile_seconds": _assumed(0.14, 0.06, 0.3, "of the host to compile a recipe"),
}


SHARES_OF_A_PEAK = ("flops_share", "memory_share", "link_share")  # which cannot pass 1


class _Measured(BaseModel):
    """A file of measured figures. It may hold other keys, such as where they were measured."""

    version: Literal[1]
    figures: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)]]


def load_figures(path: str | os.PathLike[str] | None = None) -> Figures:
    """`GAUDI2`, with what the file at `path` has measured. The default is the variable's file."""
    path = path or environment.SIM_FIGURES.read()
    if not path:
        return GAUDI2
    try:
        measured = _Measured.model_validate_json(Path(path).read_bytes()).figures
    except OSError as error:
        raise ConfigError(f"cannot read the figures in {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{part}: " for part in first["loc"])
        raise ConfigError(f"{path} is no file of figures: {where}{first['msg']}") from None
    if unknown := sorted(measured.keys() - GAUDI2.keys()):
        raise ConfigError(f"{path}: {unknown[0]!r} is not one of {', '.join(GAUDI2)}")
    for name in SHARES_OF_A_PEAK:
        if measured.get(name, 0) > 1:
            raise ConfigError(f"{path}: {name} is a share from 0 to 1, not {measured[name]:g}")
    return GAUDI2 | {
        name: Figure(value, value, value, "measured", GAUDI2[name].meaning)
        for name, value in measured.items()
    }


def by_case(figures: Figures) -> list[dict[str, float]]:
    """The figures' values in each of `CASES`."""
    return [{name: getattr(figure, case) for name, figure in figures.items()} for case in CASES]
