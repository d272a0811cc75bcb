"""A bucket plan: the closed set of shapes that may reach a device which compiles each one."""

from __future__ import annotations

import dataclasses
import json
import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.buckets.tiling import Sizes, Tiler
from hpu_runner.forward_meta.shapes import (
    MOST_PAIRS,
    SHARED_QUERIES,
    Limits,
    StepShape,
    Tile,
    TileShape,
)

# Version 2 adds `tiles` and `shared`, and lets a prefill size have no strips.
# Any other plan is saved as 1.
FORMAT_VERSIONS = (1, 2)
# A decode strip is gathered into the workspace whole, so it has a limit: this many positions,
# or if that is more, this much context for every row.
_DECODE_POSITIONS, _DECODE_CONTEXT = 1 << 19, 2048
_SHARED_POSITIONS = 1 << 17


def most_decode_rows(limits: Limits) -> int:
    return min(limits.max_num_seqs, limits.max_num_batched_tokens)


def widest_prefill_strip(limits: Limits, tokens: int) -> int:
    """Holds the longest request, or any mix of fresh prompts."""
    rows = min(tokens, limits.max_num_seqs)
    return _widest(limits, rows, tokens // limits.block_size + rows)


def widest_decode_strip(limits: Limits, rows: int) -> int:
    size = limits.block_size
    return _widest(limits, rows, max(_DECODE_POSITIONS // size, rows * -(-_DECODE_CONTEXT // size)))


def widest_shared_strip(limits: Limits) -> int:
    rows, most = min(SHARED_QUERIES, most_decode_rows(limits)), _SHARED_POSITIONS
    return min(rows * limits.max_blocks_per_seq, max(most // limits.block_size, 1))


def _widest(limits: Limits, rows: int, wanted: int) -> int:
    longest = limits.max_blocks_per_seq
    return max(longest, min(wanted, rows * longest))


@dataclass(frozen=True)
class BucketPlan:
    """The buckets of a card. Making one fails unless it covers every step that `limits` allow."""

    limits: Limits
    prefill: dict[int, Sizes]  # tokens -> the strips of a tile with as many queries
    decode: Mapping[int, Sizes]  # rows -> strips
    mixed_rows: Sizes  # the decode sizes that may stand beside a prefill part
    outputs: Sizes
    # More tiles, for parts of any size: (segments, queries in each) -> strips.
    tiles: Mapping[tuple[int, int], Sizes] = field(default_factory=dict)
    shared: Sizes = ()  # the strips for decode rows that share a prefix
    idle_shared: ClassVar[Sizes] = ()
    # Warmup leaves out the buckets that only longer requests, or more prefill rows, can reach.
    warmup_model_len: int | None = None
    warmup_prefill_rows: int | None = None

    def __post_init__(self) -> None:
        limits, rows = self.limits, most_decode_rows(self.limits)
        tokens, longest = limits.max_num_batched_tokens, limits.max_blocks_per_seq
        _check_sizes("the encoder's sizes", tuple(self.prefill), tokens, tokens)
        for size, strips in self.prefill.items():
            # Any part can be cut into tiles of the least size.
            least = longest if size == min(self.prefill) else 0
            if strips or least:
                widest = widest_prefill_strip(limits, size)
                _check_sizes(f"encoder {size}'s strips", strips, least, widest)
        for (segments, queries), strips in self.tiles.items():
            name = f"tile {segments}x{queries}"
            if min(segments, queries) < 1 or segments * queries > tokens:
                raise ConfigError(f"{name} must have from 1 to {tokens} tokens")
            _check_sizes(f"{name}'s strips", strips, 0, widest_prefill_strip(limits, queries))
        _check_sizes("the decoder's sizes", tuple(self.decode), rows, rows)
        for size, strips in self.decode.items():
            widest = widest_decode_strip(limits, size)
            _check_sizes(f"decoder {size}'s strips", strips, longest, widest)
        if self.shared:
            _check_sizes("shared", self.shared, 0, widest_shared_strip(limits))
        _check_sizes("mixed_rows", self.mixed_rows, rows, rows)
        _check_sizes("outputs", self.outputs, limits.max_output_rows, limits.max_output_rows)
        if not set(self.mixed_rows) <= set(self.decode):
            raise ConfigError("each of mixed_rows must be one of the decoder's sizes")

    @cached_property
    def tile_strips(self) -> dict[tuple[int, int], Sizes]:
        """All tiles' strips, by (segments, queries).

        A shape of over `MOST_PAIRS`, which a saved plan may have, gives way to fewer queries.
        """
        whole = [((1, size), strips) for size, strips in self.prefill.items()]
        found: dict[tuple[int, int], set[int]] = {}
        for (segments, queries), strips in [*whole, *self.tiles.items()]:
            for strip in strips:
                most = MOST_PAIRS // (strip * self.limits.block_size)
                key = (segments, queries) if segments * queries <= most else (1, max(most, 1))
                found.setdefault(key, set()).add(strip)
        return {key: tuple(sorted(found[key])) for key in sorted(found)}

    @cached_property
    def _tiler(self) -> Tiler:
        return Tiler(self.tile_strips, self.limits.block_size)

    @cached_property
    def _sizes(self) -> tuple[Sizes, Sizes]:
        return tuple(self.prefill), tuple(self.decode)

    def fit(self, need: StepShape) -> StepShape:
        """The prefill strip is a guess, for judging a plan from sizes alone: `cut` decides."""
        tokens = prefill_strip = rows = decode_strip = 0
        if need.prefill_tokens:
            tokens = _round_up(self._sizes[0], need.prefill_tokens)
            prefill_strip = _strip(self._strips_near(tokens), need.prefill_blocks)
        if need.decode_rows:
            rows = _round_up(self.mixed_rows if tokens else self._sizes[1], need.decode_rows)
            decode_strip = _strip(self.decode[rows], need.decode_blocks)
        return StepShape(tokens, prefill_strip, rows, decode_strip)

    def _strips_near(self, tokens: int) -> Sizes:
        return self.prefill[tokens] or next(
            strips for size, strips in reversed(self.prefill.items()) if strips and size < tokens
        )

    def cut(
        self, starts: Sequence[int], counts: Sequence[int], tokens: int, *, causal: bool
    ) -> Sequence[Tile]:
        return self._tiler.cut(starts, counts, tokens, causal=causal)

    def fit_outputs(self, rows: int) -> int:
        return _round_up(self.outputs, rows)

    def output_sizes(self) -> Sequence[int]:
        return self.outputs

    def warmup_shapes(self) -> Sequence[StepShape]:
        """Largest first, so that a lack of memory shows at once.

        Each part's attention compiles on its own, so a mixed bucket stands for all the strips of
        its pair of sizes.
        """
        tokens_reached, blocks, rows = self._reach()
        prefill = [
            (tokens, strip)
            for tokens in tokens_reached
            for strip in _reached(self.prefill[tokens], min(tokens, rows) * blocks)
            or self._strips_near(tokens)[:1]
        ]
        shapes = [StepShape(*part) for part in prefill]
        shapes += [
            StepShape(0, 0, size, strip)
            for size, strips in self.decode.items()
            for strip in _reached(strips, size * blocks)
        ]
        shapes += [
            StepShape(tokens, self._strips_near(tokens)[0], size, self.decode[size][0])
            for tokens in dict(prefill)
            for size in self.mixed_rows
        ]
        return sorted(shapes, reverse=True)

    def warmup_tiles(self) -> Sequence[TileShape]:
        tokens_reached, blocks, rows = self._reach()
        return [
            TileShape(segments, queries, strip)
            for (segments, queries), strips in self.tile_strips.items()
            if segments * queries <= tokens_reached[-1]
            for strip in _reached(strips, min(queries, rows) * blocks)
        ]

    def _reach(self) -> tuple[Sizes, int, int]:
        """What warmup covers: the prefill sizes, a request's blocks, and prefill rows."""
        limits = self.limits
        length = min(self.warmup_model_len or limits.max_model_len, limits.max_model_len)
        rows = min(self.warmup_prefill_rows or limits.max_num_seqs, limits.max_num_seqs)
        return _reached(tuple(self.prefill), rows * length), -(-length // limits.block_size), rows

    def bucket_counts(self) -> dict[str, int]:
        """How many buckets of each kind warmup runs."""
        counts = {"encoder": 0, "decoder": 0, "mixed": 0}
        for tokens, _, rows, _ in self.warmup_shapes():
            counts["mixed" if tokens and rows else "encoder" if tokens else "decoder"] += 1
        return counts

    def __str__(self) -> str:
        counts = self.bucket_counts()
        kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        limits = dataclasses.asdict(self.limits)
        lines = [
            f"{sum(counts.values())} buckets to warm up: {kinds}",
            ", ".join(f"{key} {value}" for key, value in limits.items()),
        ]
        parts: dict[str, Mapping[Any, Sizes]] = {
            "encoder tokens": self.prefill,
            "further tiles": self._named_tiles(),
            "decoder rows": self.decode,
        }
        for title, part in parts.items():
            if part:
                lines += ["", f"{title:>14}  strips, in blocks"]
                lines += [f"{size:>14}  {_spaced(strips) or '-'}" for size, strips in part.items()]
        lines += [
            "",
            f"decoder rows in a mixed step: {_spaced(self.mixed_rows)}",
            f"strips for a shared prefix: {_spaced(self.shared) or '-'}",
            f"rows of logits: {_spaced(self.outputs)}",
        ]
        return "\n".join(lines)

    def _named_tiles(self) -> dict[str, Sizes]:
        return {"x".join(map(str, key)): strips for key, strips in self.tiles.items()}

    def to_json(self) -> dict[str, Any]:
        """What `save` writes. The bounds on warmup belong to one run, and are left out."""
        longest = self.limits.max_blocks_per_seq
        as_first = all(max(strips, default=0) >= longest for strips in self.prefill.values())
        saved = {
            "version": 1 if as_first and not (self.tiles or self.shared) else 2,
            "limits": dataclasses.asdict(self.limits),
            "encoder": {str(size): list(strips) for size, strips in self.prefill.items()},
            "decoder": {str(size): list(strips) for size, strips in self.decode.items()},
            "mixed_rows": list(self.mixed_rows),
            "outputs": list(self.outputs),
        }
        if self.tiles:
            saved["tiles"] = {name: list(strips) for name, strips in self._named_tiles().items()}
        if self.shared:
            saved["shared"] = list(self.shared)
        return saved

    def save(self, path: str | os.PathLike[str]) -> None:
        lines = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in self.to_json().items())
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str], limits: Limits) -> BucketPlan:
        """A `ConfigError` unless the file holds a plan that was made for these very limits."""
        from hpu_runner.forward_meta.buckets.plan_file import read_plan

        try:
            saved = read_plan(Path(path), FORMAT_VERSIONS, limits)
            return cls(
                limits,
                {size: _ascending(saved.encoder[size]) for size in sorted(saved.encoder)},
                {size: _ascending(saved.decoder[size]) for size in sorted(saved.decoder)},
                _ascending(saved.mixed_rows),
                _ascending(saved.outputs),
                {key: _ascending(strips) for key, strips in saved.tiles_by_shape().items()},
                _ascending(saved.shared),
            )
        except ConfigError as error:
            raise ConfigError(f"bucket plan {path}: {error}") from None


def _check_sizes(name: str, sizes: Sizes, least_top: int, most_top: int) -> None:
    if not sizes or sizes[0] < 1 or sizes != _ascending(sizes):
        raise ConfigError(f"{name} must be one or more positive numbers, in ascending order")
    if sizes[-1] < least_top:
        raise ConfigError(f"{name} end at {sizes[-1]}, but a step may need {least_top}")
    if sizes[-1] > most_top:
        raise ConfigError(f"{name} end at {sizes[-1]}, but memory is set aside for {most_top}")


def _ascending(sizes: Sequence[int]) -> Sizes:
    return tuple(sorted(set(sizes)))


def _round_up(sizes: Sizes, need: int) -> int:
    if need > sizes[-1]:
        raise ValueError(f"{need} is beyond the plan's limit of {sizes[-1]}")
    return sizes[bisect_left(sizes, need)]


def _strip(strips: Sizes, blocks: int) -> int:
    """The least that takes the whole list. Failing that the widest, which takes any one request."""
    return _round_up(strips, min(blocks, strips[-1]))


def _reached(sizes: Sizes, most: int) -> Sizes:
    return sizes[: bisect_left(sizes, most) + 1]


def _spaced(sizes: Sizes) -> str:
    return " ".join(map(str, sizes))
