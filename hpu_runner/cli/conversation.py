"""The history of `hpu-runner chat`, cut to what the model can read."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hpu_runner.cli.output import warn
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine

Message = dict[str, str]


class Conversation:
    """A chat's messages. Each turn sends them all again, mostly from the prefix cache."""

    def __init__(self, engine: Engine, params: SamplingParams, system: str | None) -> None:
        self._intake, self._params = engine._intake, params
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []  # a user's message and its answer, and so on
        longest = self._intake.longest
        self._room = longest - min(params.max_tokens, longest // 4)  # the rest is the answer's
        # A model without a template should not wait for the first message to say so.
        self._intake.prompt_tokens(self._messages([], "Hello"), params)

    def prompt(self, text: str) -> list[Message]:
        """The messages to answer. If they are too long, the older turns are forgotten."""
        turns = self._turns
        if not self._fits(turns, text):
            # A text that cannot be answered at all should cost no history.
            alone = self._intake.prompt_tokens(self._messages([], text), self._params)
            if len(alone) >= self._intake.longest:
                return self._messages([], text)
            # Half at a time, since after each cut the rest is computed anew.
            while turns and not self._fits(turns, text):
                turns = turns[len(turns) - len(turns) // 4 * 2 :]
            if forgotten := len(self._turns) - len(turns):
                warn(f"the oldest {forgotten} messages no longer fit, and are forgotten")
            self._turns = turns
        return self._messages(turns, text)

    def add(self, text: str, answer: str) -> None:
        self._turns += [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]

    def clear(self) -> None:
        self._turns = []

    def _messages(self, turns: list[Message], text: str) -> list[Message]:
        return [*self._opening, *turns, {"role": "user", "content": text}]

    def _fits(self, turns: list[Message], text: str) -> bool:
        try:
            tokens = self._intake.prompt_tokens(self._messages(turns, text), self._params)
        except RequestError:  # far too long
            return False
        return len(tokens) <= self._room
