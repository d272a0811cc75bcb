"""A bucket plan: the closed set of shapes that may reach a device which compiles each one."""

from __future__ import annotations

import dataclasses
import json
import os
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import Limits, StepShape

FORMAT_VERSION = 1
# One decode strip holds this much context for every row. Each strip is gathered into device
# memory whole, so longer contexts take several.
_DECODE_CONTEXT = 2048

Sizes = tuple[int, ...]


def most_decode_rows(limits: Limits) -> int:
    return min(limits.max_num_seqs, limits.max_num_batched_tokens)


def widest_prefill_strip(limits: Limits, tokens: int) -> int:
    """Holds the longest request, or any mix of fresh prompts."""
    rows = min(tokens, limits.max_num_seqs)
    return _widest(limits, rows, tokens // limits.block_size + rows)


def widest_decode_strip(limits: Limits, rows: int) -> int:
    return _widest(limits, rows, rows * -(-_DECODE_CONTEXT // limits.block_size))


def _widest(limits: Limits, rows: int, wanted: int) -> int:
    longest = limits.max_blocks_per_seq
    return max(longest, min(wanted, rows * longest))


@dataclass(frozen=True)
class BucketPlan:
    """Covers every step that `limits` allow: a plan that does not cannot be made, or loaded."""

    limits: Limits
    prefill: Mapping[int, Sizes]  # tokens -> strips
    decode: Mapping[int, Sizes]  # rows -> strips
    mixed_rows: Sizes  # the decode sizes that may stand beside a prefill part
    outputs: Sizes
    # Warmup leaves out the buckets that only longer requests, or more prefill rows, can reach.
    warmup_model_len: int | None = None
    warmup_prefill_rows: int | None = None

    def __post_init__(self) -> None:
        limits, rows = self.limits, most_decode_rows(self.limits)
        self._check_part(
            "encoder", self.prefill, limits.max_num_batched_tokens, widest_prefill_strip
        )
        self._check_part("decoder", self.decode, rows, widest_decode_strip)
        _check_sizes("mixed_rows", self.mixed_rows, rows, rows)
        _check_sizes("outputs", self.outputs, limits.max_output_rows, limits.max_output_rows)
        if not set(self.mixed_rows) <= set(self.decode):
            raise ConfigError("each of mixed_rows must be one of the decoder's sizes")

    def _check_part(
        self, name: str, part: Mapping[int, Sizes], most: int, widest: Callable[[Limits, int], int]
    ) -> None:
        _check_sizes(f"the {name}'s sizes", tuple(part), most, most)
        longest = self.limits.max_blocks_per_seq
        for size, strips in part.items():
            _check_sizes(f"{name} {size}'s strips", strips, longest, widest(self.limits, size))

    def fit(self, need: StepShape) -> StepShape:
        tokens = prefill_strip = rows = decode_strip = 0
        if need.prefill_tokens:
            tokens = _round_up(tuple(self.prefill), need.prefill_tokens)
            prefill_strip = _strip(self.prefill[tokens], need.prefill_blocks)
        if need.decode_rows:
            rows = _round_up(self.mixed_rows if tokens else tuple(self.decode), need.decode_rows)
            decode_strip = _strip(self.decode[rows], need.decode_blocks)
        return StepShape(tokens, prefill_strip, rows, decode_strip)

    def fit_outputs(self, rows: int) -> int:
        return _round_up(self.outputs, rows)

    def output_sizes(self) -> Sequence[int]:
        return self.outputs

    def warmup_shapes(self) -> Sequence[StepShape]:
        """Largest first, so that a lack of memory shows at once.

        Each part's attention compiles on its own, so a mixed bucket stands for all the strips of
        its pair of sizes.
        """
        limits = self.limits
        length = min(self.warmup_model_len or limits.max_model_len, limits.max_model_len)
        blocks = -(-length // limits.block_size)
        rows = min(self.warmup_prefill_rows or limits.max_num_seqs, limits.max_num_seqs)
        prefill = [
            (tokens, strip)
            for tokens in _reached(tuple(self.prefill), rows * length)
            for strip in _reached(self.prefill[tokens], min(tokens, rows) * blocks)
        ]
        shapes = [StepShape(*part) for part in prefill]
        shapes += [
            StepShape(0, 0, size, strip)
            for size, strips in self.decode.items()
            for strip in _reached(strips, size * blocks)
        ]
        shapes += [
            StepShape(tokens, self.prefill[tokens][0], size, self.decode[size][0])
            for tokens in dict(prefill)
            for size in self.mixed_rows
        ]
        return sorted(shapes, reverse=True)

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
        for title, part in (("encoder tokens", self.prefill), ("decoder rows", self.decode)):
            lines += ["", f"{title:>14}  strips, in blocks"]
            lines += [f"{size:>14}  {_spaced(strips)}" for size, strips in part.items()]
        lines += [
            "",
            f"decoder rows in a mixed step: {_spaced(self.mixed_rows)}",
            f"rows of logits: {_spaced(self.outputs)}",
        ]
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """What `save` writes. The bounds on warmup belong to one run, and are left out."""
        return {
            "version": FORMAT_VERSION,
            "limits": dataclasses.asdict(self.limits),
            "encoder": {str(size): list(strips) for size, strips in self.prefill.items()},
            "decoder": {str(size): list(strips) for size, strips in self.decode.items()},
            "mixed_rows": list(self.mixed_rows),
            "outputs": list(self.outputs),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        lines = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in self.to_json().items())
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str], limits: Limits) -> BucketPlan:
        """A `ConfigError` unless the file holds a plan that was made for these very limits."""
        from hpu_runner.forward_meta.buckets.plan_file import read_plan

        try:
            saved = read_plan(Path(path), FORMAT_VERSION, limits)
            return cls(
                limits,
                {size: _ascending(saved.encoder[size]) for size in sorted(saved.encoder)},
                {size: _ascending(saved.decoder[size]) for size in sorted(saved.decoder)},
                _ascending(saved.mixed_rows),
                _ascending(saved.outputs),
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
