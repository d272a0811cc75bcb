"""An estimate, as text for an operator and as JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from hpu_runner.config import RunnerConfig
from hpu_runner.estimate.serving import Speed
from hpu_runner.estimate.workload import Workload
from hpu_runner.model_runner.remedies import Remedy, no_room_on_cards
from hpu_runner.model_runner.retention import Retention
from hpu_runner.model_runner.sizing import limits_of
from hpu_runner.ops.sim.figures import RECIPE_CACHE_SIZE, Figures

if TYPE_CHECKING:
    from hpu_runner.ops.sim.arrays import Array

_SETTINGS = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "block_size"),
    *("tensor_parallel_size", "data_parallel_size", "enable_expert_parallel", "enable_overlap"),
    "nnodes",
)


@dataclass(frozen=True)
class Started:
    """What start-up comes to."""

    num_blocks: int
    cache_gib: float
    buckets: int
    recipes: int
    warmup_s: Array  # [3]
    requests_at_once: int  # of the workload's


@dataclass(frozen=True)
class Estimate:
    """Whether a model fits, and then its speed. If not, the problem and its remedies."""

    model: str  # as the user named it
    config: RunnerConfig
    workload: Workload
    figures: Figures
    weights_gib: float  # on each rank
    card_gib: float
    retention: Retention
    cards: dict[int, int]  # the KV blocks that each replica has room for, by the number of cards
    started: Started | None = None
    speed: Speed | None = None
    problem: str | None = None
    remedies: list[Remedy] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        started, workload = self.started, asdict(self.workload)
        del workload["start_tokens"]
        times = {"warmup_s": started.warmup_s if started else None}
        times |= {each.name: getattr(self.speed, each.name, None) for each in fields(Speed)}
        counts = ("buckets", "recipes", "requests_at_once")
        return {
            "model": self.model,
            "fits": self.problem is None,
            "problem": self.problem,
            "remedies": self.remedies,
            "weights_gib": self.weights_gib,
            "num_blocks": started.num_blocks if started else 0,
            "full_length_requests": self._full_length(started.num_blocks if started else 0),
            "room_by_cards": {str(cards): blocks for cards, blocks in self.cards.items()},
            **{name: getattr(started, name, None) for name in counts},
            "times": "calculated",
            **{name: None if x is None else float(x[0]) for name, x in times.items()},
            "ranges": {
                k: [float(x.min()), float(x.max())] for k, x in times.items() if x is not None
            },
            "workload": workload,
            "settings": {key: getattr(self.config, key) for key in _SETTINGS},
            "assumptions": {name: figure._asdict() for name, figure in self.figures.items()},
        }

    def __str__(self) -> str:
        parts = [self._verdict(), self._memory(), self._by_cards()]
        if self.speed:
            parts += [self._times(), self._basis()]
        return "\n\n".join("\n".join(lines) for lines in parts)

    def _verdict(self) -> list[str]:
        config = self.config
        cards = _count(config.tensor_parallel_size * config.data_parallel_size, "Gaudi 2 card")
        cards += f" in {config.nnodes} machines" if config.nnodes > 1 else ""
        if self.problem is None:
            return [f"{self.model} fits on {cards}."]
        lines = [f"{self.model} does not fit on {cards}: {self.problem}."]
        if not self.remedies:
            return [*lines, f"{no_room_on_cards(config)}."]
        first, *others = map(_as_flags, self.remedies)
        return [*lines, f"It fits {first}", *(f"     or {other}" for other in others)]

    def _memory(self) -> list[str]:
        limits, started = limits_of(self.config), self.started
        rows = [
            ("Limits", ", ".join(f"{key} {getattr(limits, key):,}" for key in _SETTINGS[:3])),
            ("Weights", f"{_number(self.weights_gib)} GiB of each card's {self.card_gib:.1f}"),
        ]
        if started:
            blocks = f"{_count(started.num_blocks, 'block')} of {limits.block_size} tokens"
            users = _count(self._full_length(started.num_blocks), "request")
            size = _number(started.cache_gib)
            rows += [
                ("KV cache", f"{size} GiB: {blocks}, for {users} at full length"),
                ("Warmup", f"{started.buckets:,} buckets, {started.recipes:,} recipes"),
            ]
            if started.recipes > RECIPE_CACHE_SIZE:
                rows += [
                    ("", f"The plugin keeps {RECIPE_CACHE_SIZE:,}, and compiles others again"),
                    ("", "while serving: raise FLAGS_intel_hpu_recipe_cache_num"),
                ]
        return [f"{name:10}{text}" for name, text in rows]

    def _by_cards(self) -> list[str]:
        users = f"Requests of {self.config.max_model_len:,} tokens"
        lines = [f"Cards  Room for KV blocks  {users}"]
        for cards, blocks in self.cards.items():
            room = f"{blocks:,}" if blocks else "none"
            lines.append(f"{cards:5}  {room:>18}  {self._full_length(blocks):{len(users)},}")
        return lines

    def _times(self) -> list[str]:
        speed, started, work = self.speed, self.started, self.workload
        assert speed and started
        what = f"{_count(work.batch, 'request')} of {_count(work.prompt_len, 'prompt token')}"
        what += f" after {work.cached_len:,} cached" if work.cached_len else ""
        what += f", and {work.new_tokens:,} new" if work.new_tokens else ""
        if work.new_tokens and work.batch > started.requests_at_once:
            what += f". {started.requests_at_once:,} run at once, and the others wait"
        rows = {
            "Warmup": (started.warmup_s, "s"),
            "Prefill": (speed.prefill_tokens_per_s, "tokens/s"),
            "Decode": (speed.decode_tokens_per_s, "tokens/s"),
            "First token": (speed.ttft_ms, "ms"),
            "Each next token": (speed.tpot_ms, "ms"),
            "All requests": (speed.total_s, "s"),
        }
        lines = [f"For {what}.", f"{'Calculated, not measured':36}  Range"]
        for name, (x, unit) in rows.items():
            if x is not None:
                spread = f"{_number(x.min())} to {_number(x.max())}"
                lines.append(f"{name:16}{_number(x[0]):>11} {unit:8}  {spread}")
        return lines

    def _basis(self) -> list[str]:
        def named(source: str) -> list[str]:
            return [name for name, figure in self.figures.items() if figure.source == source]

        lines = [
            f"The times rest on {len(named('published'))} published and {len(named('assumed'))} "
            "assumed figures of the card, which --json lists.",
            "The range has every assumed one at its best, and at its worst. It is no bound:",
            "at 256 rows, the calculation gave twice the published speed of another program.",
        ]
        if not self.config.enable_overlap:
            lines.append("The host's scheduling and input preparation are left out.")
        if measured := named("measured"):
            return [*lines, f"These were measured on a card: {', '.join(measured)}."]
        return [*lines, "On a card, `hpu-runner verify --save-figures FILE` measures most of them."]

    def _full_length(self, blocks: int) -> int:
        each = self.retention.blocks_for(limits_of(self.config).max_model_len)
        return blocks // each * self.config.data_parallel_size


def _as_flags(remedy: Remedy) -> str:
    flags = {f"--{key.replace('_', '-')}": value for key, value in remedy.items()}
    given = " ".join(f"{flag} {value}" for flag, value in flags.items() if value)
    parts = [f"with {given}"] if given else []
    return " and ".join(parts + [f"without {flag}" for flag, value in flags.items() if not value])


def _count(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _number(value: float) -> str:
    """Three digits: the assumptions carry no more."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 99.95 else f"{value:#.3g}"
