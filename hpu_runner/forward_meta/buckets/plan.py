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
# One decoder window holds this much context for every row. Each window is gathered into device
# memory whole, so longer contexts take several.
_DECODER_CONTEXT = 2048

Sizes = tuple[int, ...]


def most_decoder_rows(limits: Limits) -> int:
    return min(limits.max_num_seqs, limits.max_num_batched_tokens)


def widest_encoder_window(limits: Limits, tokens: int) -> int:
    """Holds the longest request, or any mix of fresh prompts."""
    rows = min(tokens, limits.max_num_seqs)
    return _widest(limits, rows, tokens // limits.block_size + rows)


def widest_decoder_window(limits: Limits, rows: int) -> int:
    return _widest(limits, rows, rows * -(-_DECODER_CONTEXT // limits.block_size))


def _widest(limits: Limits, rows: int, wanted: int) -> int:
    longest = limits.max_blocks_per_seq
    return max(longest, min(wanted, rows * longest))


@dataclass(frozen=True)
class BucketPlan:
    """Covers every step that `limits` allow: a plan that does not cannot be made, or loaded."""

    limits: Limits
    encoder: Mapping[int, Sizes]  # tokens -> windows
    decoder: Mapping[int, Sizes]  # rows -> windows
    mixed_rows: Sizes  # the decoder sizes that may stand beside an encoder part
    outputs: Sizes
    # Warmup leaves out the buckets that only longer requests, or more prefill rows, can reach.
    warmup_model_len: int | None = None
    warmup_prefill_rows: int | None = None

    def __post_init__(self) -> None:
        limits, rows = self.limits, most_decoder_rows(self.limits)
        self._check_part(
            "encoder", self.encoder, limits.max_num_batched_tokens, widest_encoder_window
        )
        self._check_part("decoder", self.decoder, rows, widest_decoder_window)
        _check_sizes("mixed_rows", self.mixed_rows, rows, rows)
        _check_sizes("outputs", self.outputs, limits.max_output_rows, limits.max_output_rows)
        if not set(self.mixed_rows) <= set(self.decoder):
            raise ConfigError("each of mixed_rows must be one of the decoder's sizes")

    def _check_part(
        self, name: str, part: Mapping[int, Sizes], most: int, widest: Callable[[Limits, int], int]
    ) -> None:
        _check_sizes(f"the {name}'s sizes", tuple(part), most, most)
        longest = self.limits.max_blocks_per_seq
        for size, windows in part.items():
            _check_sizes(f"{name} {size}'s windows", windows, longest, widest(self.limits, size))

    def fit(self, need: StepShape) -> StepShape:
        tokens = encoder_window = rows = decoder_window = 0
        if need.encoder_tokens:
            tokens = _round_up(tuple(self.encoder), need.encoder_tokens)
            encoder_window = _window(self.encoder[tokens], need.encoder_blocks)
        if need.decoder_rows:
            rows = _round_up(self.mixed_rows if tokens else tuple(self.decoder), need.decoder_rows)
            decoder_window = _window(self.decoder[rows], need.decoder_blocks)
        return StepShape(tokens, encoder_window, rows, decoder_window)

    def fit_outputs(self, rows: int) -> int:
        return _round_up(self.outputs, rows)

    def output_sizes(self) -> Sequence[int]:
        return self.outputs

    def warmup_shapes(self) -> Sequence[StepShape]:
        """Largest first, so that a lack of memory shows at once.

        Each part's attention compiles on its own, so a mixed bucket stands for all the windows of
        its pair of sizes.
        """
        limits = self.limits
        length = min(self.warmup_model_len or limits.max_model_len, limits.max_model_len)
        blocks = -(-length // limits.block_size)
        rows = min(self.warmup_prefill_rows or limits.max_num_seqs, limits.max_num_seqs)
        encoder = [
            (tokens, window)
            for tokens in _reached(tuple(self.encoder), rows * length)
            for window in _reached(self.encoder[tokens], min(tokens, rows) * blocks)
        ]
        shapes = [StepShape(*part) for part in encoder]
        shapes += [
            StepShape(0, 0, size, window)
            for size, windows in self.decoder.items()
            for window in _reached(windows, size * blocks)
        ]
        shapes += [
            StepShape(tokens, self.encoder[tokens][0], size, self.decoder[size][0])
            for tokens in dict(encoder)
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
        for title, part in (("encoder tokens", self.encoder), ("decoder rows", self.decoder)):
            lines += ["", f"{title:>14}  windows, in blocks"]
            lines += [f"{size:>14}  {_spaced(windows)}" for size, windows in part.items()]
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
            "encoder": {str(size): list(windows) for size, windows in self.encoder.items()},
            "decoder": {str(size): list(windows) for size, windows in self.decoder.items()},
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


def _window(windows: Sizes, blocks: int) -> int:
    """The least that takes the whole list. Failing that the widest, which takes any one request."""
    return _round_up(windows, min(blocks, windows[-1]))


def _reached(sizes: Sizes, most: int) -> Sizes:
    return sizes[: bisect_left(sizes, most) + 1]


def _spaced(sizes: Sizes) -> str:
    return " ".join(map(str, sizes))
