"""Several answers to one prompt (`n`). They share its blocks through the prefix cache."""

from __future__ import annotations

from dataclasses import replace

from hpu_runner.engine.chat_template import CHAT_OPTIONS
from hpu_runner.engine.generation import Generation
from hpu_runner.engine.intake import Intake, Prompt
from hpu_runner.engine.results import Delta, Result
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams, seed_of_choice


class Choices:
    """The answers to one prompt, gathered as they end."""

    def __init__(self, intake: Intake, prompt: Prompt, params: SamplingParams) -> None:
        assert params.n is not None
        if params.n > 1 and params.num_beams > 1:
            raise RequestError("beam search (num_beams above 1) gives one answer: n must be 1")
        self._intake, self.count = intake, params.n
        self._tokens = intake.prompt_tokens(prompt, params)
        self._params = params.replace(n=None, **dict.fromkeys(CHAT_OPTIONS))
        self._first = intake.generation(self._tokens, self._params)
        self._results: dict[int, Result] = {}

    def generation(self, number: int) -> Generation:
        """Number 0 is the answer that the prompt would get without `n`."""
        if not number:
            return self._first
        seed = self._params.seed
        own = None if seed is None else seed_of_choice(seed, number)
        params = self._params.replace(seed=own, prompt_logprobs=None)
        return self._intake.generation(self._tokens, params)

    def add(self, number: int, delta: Delta) -> Delta | None:
        """Takes an answer's only delta. Returns the prompt's, once every answer has ended."""
        assert delta.result is not None
        self._results[number] = delta.result
        if len(self._results) < self.count:
            return None
        first = self._results[0]
        of_prompt = {key: value for key, value in vars(first).items() if key.startswith("prompt_")}
        choices = [replace(self._results[number], **of_prompt) for number in range(self.count)]
        shown = next((choice for choice in choices if choice.error), first)
        return Delta(delta.index, shown.token_ids, shown.text, replace(shown, choices=choices))
