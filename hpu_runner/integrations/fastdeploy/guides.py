"""What FastDeploy leaves to its runner's masks: a grammar, and a limit on reasoning."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

from hpu_runner import SamplingParams
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.sampling import bitmask_of
from hpu_runner.text.structured.compiler import MAX_KEPT, Compiler
from hpu_runner.text.structured.constraint import Constraint
from hpu_runner.text.structured.definition import Definition
from hpu_runner.text.tokenizer import Tokenizer


class Grammars:
    """A definition is tried, within limits, where it arrives. The workers get its translation.

    They could not try it themselves: one rank might pass a limit on time that another keeps.
    """

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        compiler = functools.cache(lambda: Compiler(Tokenizer(folder), vocab_size))
        kept = functools.lru_cache(MAX_KEPT)
        self._translate = kept(lambda definition: compiler().translate(definition))
        self._matcher = kept(lambda grammar: compiler().matcher(grammar, "the constraint"))

    def translate(self, params: SamplingParams, kind: str) -> str:
        """Raises `RequestError` if it cannot be compiled."""
        grammar = self._translate(Definition.of(params, kind, after_space=False))
        self._matcher(grammar)
        return grammar

    def start(self, grammar: str, end_tokens: list[int]) -> Constraint:
        matcher = self._matcher(grammar).deep_copy()
        return Constraint(matcher, end_tokens, self._vocab_size, rolls_back=False)


@dataclass
class Guide:
    """One request's masks. Its grammar begins when its reasoning has ended."""

    constraint: Constraint | None
    reasoning_end: int | None  # the token that ends the reasoning, until it has come
    reasoning_left: int | None  # tokens, if there is a limit

    def bitmask(self, vocab_size: int) -> Ints | None:
        """[1, W], or None if any token may come."""
        if self.reasoning_end is None:
            return self.constraint.bitmask() if self.constraint else None
        if self.reasoning_left == 0:
            return bitmask_of([self.reasoning_end], vocab_size)[None]
        return None

    def follow(self, token: int) -> bool:
        """Move on by a token. False if the output was complete without it."""
        if self.reasoning_end is None:
            constraint = self.constraint
            return not constraint or (not constraint.is_over and constraint.consume([token]) == 1)
        if token == self.reasoning_end:
            self.reasoning_end = None
        elif self.reasoning_left:
            self.reasoning_left -= 1
        return True
