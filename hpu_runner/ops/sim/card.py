"""What a card remembers: its recipes, its workspace, its counts and its timelines."""

from __future__ import annotations

import ctypes
import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from hpu_runner.ops.sim import plugin, prices
from hpu_runner.ops.sim.arrays import I64, Array
from hpu_runner.ops.sim.checks import refuse
from hpu_runner.ops.sim.figures import (
    MASK_PLANE_LIMIT,
    RECIPE_CACHE_SIZE,
    Figures,
    by_case,
    load_figures,
)
from hpu_runner.ops.sim.plugin import Logged
from hpu_runner.ops.sim.prices import Collective, Cost, Work
from hpu_runner.ops.sim.timeline import Timeline

_TALLIED = ("launches", "host_syncs", "h2d_copies", "d2h_copies", "cpu_fallbacks")
_T = TypeVar("_T")
_serials = itertools.count(1)


class CacheExtent(NamedTuple):
    """Each of a layer's keys and values is `blocks` blocks, and the last is the pad block."""

    blocks: int
    block_elements: int


class Launch:
    """A call of an op. `key` and `shapes` choose its recipe, as the vendor's cache key does.

    `frozen` is all else that the graph is built from. A card would silently go on with the values
    of the first call. `cost` is asked for when the recipe is compiled.
    """

    def __init__(
        self,
        op: str,
        key: Hashable,
        shapes: Iterable[Sequence[int]],
        frozen: Mapping[str, object],
        cost: Callable[[], Cost],
    ) -> None:
        self.op, self.frozen, self.cost = op, frozen, cost
        # The vendor's key strings the shapes together with nothing between them.
        self.key = (op, key, *[size for shape in shapes for size in shape])


class _Recipe(NamedTuple):
    """A compiled graph: the arguments that it was compiled for, and what a launch of it costs."""

    frozen: Mapping[str, object]
    seconds: list[float]  # in each case
    workspace: int
    attention_scores: int
    gives_nan: bool


@dataclass(frozen=True)
class Times:
    """Seconds, each [3]: central, optimistic, pessimistic. Subtract two for what lies between."""

    elapsed: Array  # until all that was asked is done
    host_clock: Array  # until the host is free, which it may be before the card
    host: Array  # the host's own work: its clock, less its waits
    compiling: Array  # part of the host's work
    card: Array  # the card's work

    @property
    def card_idle(self) -> Array:
        idle: Array = self.elapsed - self.card
        return idle

    def __sub__(self, earlier: Times) -> Times:
        return Times(*(getattr(self, f.name) - getattr(earlier, f.name) for f in fields(self)))


class Card:
    """One process's view of a card. Paddle's calls are charged to the card that is in use.

    A `dry` card computes nothing and touches no memory. It counts and prices all the same.
    """

    in_use: ClassVar[Card]

    def __init__(self, *, dry: bool = False, figures: Figures | None = None) -> None:
        self.dry, self.figures = dry, figures or load_figures()
        self.module = 0  # its id, by which Paddle names its place
        self.cache_extents: dict[int, CacheExtent] = {}  # by model
        self.compiled: Counter[str] = Counter()  # recipes, by op
        self.fell_back: Counter[str] = Counter()  # by kernel
        self.skipped: Counter[str] = Counter()  # launches that found no workspace, by op
        self.gave_nan: Counter[str] = Counter()  # launches whose mask was too large, by op
        self.collectives: Counter[str] = Counter()  # by kind
        self.seconds_by_op: defaultdict[str, float] = defaultdict(float)  # the card's, central
        self.attention_scores = 0
        self._plugin = plugin.load()
        self._tally = plugin.Tally(dry=dry, serial=next(_serials))
        self._tally.memory_total = plugin.memory_size(dry=dry)
        self._timelines = [Timeline(values) for values in by_case(self.figures)]
        self._recipes: OrderedDict[Hashable, _Recipe] = OrderedDict()
        self._replays: list[Launch] = []
        self._tape: list[tuple[str, int, Sequence[float]]] | None = None  # while it records
        self.use()

    def use(self) -> None:
        previous = getattr(Card, "in_use", None)
        if previous is not self:
            if previous:
                previous._catch_up()
            Card.in_use = self
            self._plugin.shared.tally = ctypes.pointer(self._tally)

    # What has happened. The attributes above are up to date after any of these.

    def counters(self) -> dict[str, int]:
        self._catch_up()
        tallied = {name: getattr(self._tally, name) for name in _TALLIED}
        return {"recipes": self.compiled.total(), **tallied}

    def times(self) -> Times:
        self._catch_up()
        rows = [(t.end, t.host, t.host - t.waiting, t.compiling, t.busy) for t in self._timelines]
        return Times(*np.array(rows).T)

    def reads(self) -> Array:
        """[n, 3] when each of the latest downloads returned to the host."""
        self._catch_up()
        return np.array([timeline.reads for timeline in self._timelines]).T

    @property
    def memory_total(self) -> int:
        return int(self._tally.memory_total)

    @property
    def workspace(self) -> int:
        """Bytes. It is shared by all recipes, only grows, and lies outside Paddle's allocator."""
        return int(self._tally.workspace)

    # What the host asks for.

    def spend_host_time(self, seconds: float | Sequence[float] | Array) -> None:
        """Work of the host that the card never sees: one figure, or one for each case."""
        self._catch_up()
        for timeline, each in zip(self._timelines, np.broadcast_to(seconds, 3), strict=True):
            timeline.host += float(each)

    def launch(self, launch: Launch) -> bool:
        """Queue a recipe, compiling it first if there is none. False if it is skipped."""
        self._catch_up()
        runs = self._run(launch, self._plugin.current_stream())
        self._tally.launches += 1
        self._tally.waited = 0
        return runs

    def replayable(self, launch: Launch) -> int:
        """The number by which the plugin logs a dry call just like this one, without Python."""
        self._replays.append(launch)
        return len(self._replays) - 1

    def collective(
        self, kind: Collective, size: int, ranks: int, nodes: int = 1, stream: int = 0
    ) -> None:
        """Of `size` bytes from each rank. The other ranks are taken to arrive when this does."""
        self._catch_up()
        seconds = [
            prices.collective_seconds(kind, size, ranks, nodes, t.figures) for t in self._timelines
        ]
        self._occupy(kind, stream or self._plugin.current_stream(), seconds)
        self.collectives[kind] += 1
        self._tally.waited = 0

    def record(self, work: Callable[[], _T]) -> tuple[_T, Callable[[], None] | None]:
        """The result of `work`, and a function that has a dry card do the same again.

        There is none unless the work was all launches and collectives that it has run before.
        """

        def unusual() -> object:
            counts = self.counters() | {"launches": 0}
            return counts, self.workspace, self.skipped.total(), self.gave_nan.total()

        before, launches, scores = unusual(), self._tally.launches, self.attention_scores
        collectives = self.collectives.copy()
        self._tape = []
        tape = self._tape
        result = work()
        repeatable = unusual() == before and self._tape is tape
        self._tape = None
        launches, scores = self._tally.launches - launches, self.attention_scores - scores
        collectives = self.collectives - collectives

        def repeat() -> None:
            self._catch_up()
            for op, stream, seconds in tape:
                self._occupy(op, stream, seconds)
            self._tally.launches += launches
            self.attention_scores += scores
            self.collectives.update(collectives)

        return result, repeat if repeatable else None

    def check_writes(self, target: Array, rows: Array, row_elements: int) -> None:
        """`rows` of `target`, each of `row_elements`, are written at once: none may come twice."""
        ordered = np.sort(rows, axis=None)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]].astype(I64)
        if not len(repeated):
            return
        for blocks, block_elements in self.cache_extents.values():
            if target.size in (blocks * block_elements, 2 * blocks * block_elements):
                ends = np.stack([repeated * row_elements, (repeated + 1) * row_elements - 1])
                repeated = repeated[(ends // block_elements % blocks != blocks - 1).any(axis=0)]
        if len(repeated):
            refuse(f"index {repeated[0]} is written twice, and which write wins is unknown")

    def _run(self, launch: Launch, stream: int) -> bool:
        recipe = self._recipes.get(launch.key)
        if recipe is None:
            recipe = self._compile(launch)
        elif recipe.frozen is launch.frozen or recipe.frozen == launch.frozen:
            self._recipes.move_to_end(launch.key)
        else:
            first, now = recipe.frozen, launch.frozen
            name = next(name for name in {**first, **now} if first.get(name) != now.get(name))
            refuse(
                f"its recipe was compiled for {name} = {first.get(name)}, not {now.get(name)}, "
                f"and the cache key cannot tell them apart"
            )
        if recipe.workspace and not self._find_workspace(recipe.workspace, stream):
            self.skipped[launch.op] += 1
            self._occupy(launch.op, stream, [0.0] * 3)
            return False
        self._occupy(launch.op, stream, recipe.seconds)
        self.attention_scores += recipe.attention_scores
        if recipe.gives_nan:
            self.gave_nan[launch.op] += 1
        return True

    def _compile(self, launch: Launch) -> _Recipe:
        cost = launch.cost()
        recipe = self._recipes[launch.key] = _Recipe(
            launch.frozen,
            self._seconds(cost),
            prices.workspace_bytes(cost, self._timelines[0].figures),
            cost.attention_scores,
            cost.mask_plane >= MASK_PLANE_LIMIT,
        )
        self.compiled[launch.op] += 1
        if len(self._recipes) > RECIPE_CACHE_SIZE:
            self._recipes.popitem(last=False)
        for timeline in self._timelines:
            timeline.compile()
        return recipe

    def _seconds(self, cost: Cost) -> list[float]:
        cases = [timeline.figures for timeline in self._timelines]
        return [case["launch_seconds"] + prices.work_seconds(cost, case) for case in cases]

    def _occupy(self, op: str, stream: int, seconds: Sequence[float]) -> None:
        central, optimistic, pessimistic = self._timelines
        central.launch(stream, seconds[0])
        optimistic.launch(stream, seconds[1])
        pessimistic.launch(stream, seconds[2])
        self.seconds_by_op[op] += seconds[0]
        if self._tape is not None:
            self._tape.append((op, stream, seconds))

    def _find_workspace(self, size: int, stream: int) -> bool:
        if size <= self._tally.workspace:
            return True
        for timeline in self._timelines:
            timeline.stall_queue(stream)
        if self._plugin.shared.memory_used + size > self._tally.memory_total:
            return False
        self._tally.workspace = size
        return True

    def _catch_up(self) -> None:
        """Put on the timelines what the plugin has logged since Python last looked."""
        if not self._plugin.shared.logged or Card.in_use is not self:
            return
        for what, stream, value in self._plugin.take_log():
            if what == _REPLAY:
                self._run(self._replays[value], stream)
            elif what == Logged.COPY_ON_CARD:
                self._occupy("copy", stream, self._seconds(Cost([Work(moved=2 * value)])))
            else:
                self._tape = None  # a copy or a wait cannot be repeated
                for timeline in self._timelines:
                    _ON_TIMELINE[what](timeline, stream, value)


_REPLAY = int(Logged.REPLAY)
_ON_TIMELINE: dict[int, Callable[[Timeline, int, int], None]] = {
    Logged.UPLOAD: Timeline.copy,
    Logged.DOWNLOAD: Timeline.download,
    Logged.RECORD: lambda timeline, stream, event: timeline.record(event, stream),
    Logged.FOLLOW: Timeline.follow,
    Logged.WAIT: lambda timeline, stream_or_event, _: timeline.wait(stream_or_event),
    Logged.WAIT_FOR_ALL: lambda timeline, *_: timeline.wait_for_all(),
}
