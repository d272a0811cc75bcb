"""Beam search, with the rules of transformers' (`early_stopping=False`).

Each round, every beam joins the runner for one token and asks for the top log-probabilities. The
best continuations then take the beams' places, and their blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from hpu_runner.engine.generation import Generation
from hpu_runner.engine.task import TokenRun
from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.sampling import MAX_LOGPROBS
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request, TokenLogprobs
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.text.tokenizer import Tokenizer

_SUPPORTED = {
    "num_beams",
    "length_penalty",
    "max_tokens",
    "min_tokens",
    "stop_token_ids",
    "ignore_eos",
    "logprobs",
    "lora",
    "seed",  # changes nothing
}


def beam_step_params(
    params: SamplingParams, end_tokens: frozenset[int], vocab_size: int
) -> SamplingParams:
    """What each beam asks of the runner. Refuses what the search does not implement."""
    defaults = SamplingParams()
    for name in sorted(params.model_fields_set - _SUPPORTED):
        if getattr(params, name) != getattr(defaults, name):
            raise RequestError(f"beam search (num_beams above 1) cannot be combined with {name}")
    needed = params.num_beams + len(end_tokens)  # enough to go on with, if every end is among them
    if needed > MAX_LOGPROBS:
        raise RequestError(
            f"num_beams and the tokens that end a request come to {needed}; "
            f"the limit is {MAX_LOGPROBS}"
        )
    top = -1 if params.logprobs == -1 else min(max(needed, params.logprobs or 0), vocab_size)
    return SamplingParams(
        max_tokens=params.max_tokens, ignore_eos=True, logprobs=top, lora=params.lora
    )


class _Path(NamedTuple):
    """A beam's tokens, as a list linked backwards, so that beams share their past."""

    score: float  # the sum of the log-probabilities
    token: int = -1
    top: dict[int, float] | None = None  # what `token` was chosen from
    before: _Path | None = None

    def entries(self) -> list[TokenLogprobs]:
        entries, path = [], self
        while path.before is not None and path.top is not None:
            rank = 1 + list(path.top).index(path.token)
            entries.append(TokenLogprobs(path.token, path.top[path.token], rank, path.top))
            path = path.before
        return entries[::-1]


class BeamSearch(Generation):
    """A generation that keeps several continuations alive, and answers with the best."""

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        max_len: int,
        end_tokens: frozenset[int],
        tokenizer: Tokenizer | None,
        *,
        is_source: bool,
    ) -> None:
        prompt_len = len(request.prompt_token_ids)
        super().__init__(
            request, params, prompt_len + 1, end_tokens, tokenizer, is_source=is_source
        )
        self._max_new = max_len - prompt_len
        self._length = 0  # new tokens in each live beam
        self._paths = {self.runs[0]: _Path(0.0)}
        self._answers: dict[TokenRun, dict[int, float]] = {}
        self._ended: list[tuple[float, _Path]] = []  # best first, by score over length

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        if runner_id in output.errors:
            return self._finish("error", output.errors[runner_id])
        if sampled:
            self._answers[run] = output.logprobs[runner_id].top
        if len(self._answers) < len(self.runs):
            return None
        self._length += 1
        self._paths = self._next_round()
        self._answers.clear()
        return list(self._paths) if self._can_improve() else self._finish_with_best()

    def resume(self, computed: int) -> None:
        self._answers.clear()

    def _next_round(self) -> dict[TokenRun, _Path]:
        may_end = self._length > self.params.min_tokens
        candidates = [
            (path.score + logprob, token, run)
            for run, path in self._paths.items()
            for token, logprob in self._answers[run].items()
            if may_end or token not in self._end_tokens
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        live: dict[TokenRun, _Path] = {}
        for place, (score, token, run) in enumerate(candidates):
            path = _Path(score, token, self._answers[run], self._paths[run])
            if token not in self._end_tokens and self._length < self._max_new:
                live[run.fork(token)] = path
                if len(live) == self.width:
                    break
            elif place < self.width:
                self._ended.append((self._per_length(score), path))
        self._ended.sort(key=lambda ended: -ended[0])
        del self._ended[self.width :]
        return live

    def _per_length(self, score: float) -> float:
        return float(score / self._length**self.params.length_penalty)

    def _can_improve(self) -> bool:
        if not self._paths:
            return False
        best = next(iter(self._paths.values()))
        return len(self._ended) < self.width or self._per_length(best.score) > self._ended[-1][0]

    def _finish_with_best(self) -> list[TokenRun]:
        if not self._ended:
            return self._finish("error", "min_tokens leaves no token to choose")
        _, best = self._ended[0]
        self._logprobs = best.entries()
        self._output = [entry.token_id for entry in self._logprobs]
        return self._finish("stop" if best.token in self._end_tokens else "length")
