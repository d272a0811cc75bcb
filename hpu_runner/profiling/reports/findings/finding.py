"""A finding, and what all the rules that make them share."""

from __future__ import annotations

from typing import Final, NamedTuple

NOTABLE: Final = 0.1  # a share of the time, or of the tokens, that is worth a sentence


class Finding(NamedTuple):
    """One piece of advice."""

    weight: float  # roughly the share of the time at stake; it only orders the findings
    text: str


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
