"""The completion of one prompt."""

from __future__ import annotations

from functools import cache

from hpu_runner.engine.results import Delta, Result
from hpu_runner.engine.task import Task, TokenRun
from hpu_runner.engine.text_stream import TextStream
from hpu_runner.model_runner.batch import FinishReason, ModelRunnerOutput, Request, TokenLogprobs
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.text.tokenizer import Tokenizer


class Generation(Task):
    """One prompt's output so far: its tokens, text and log-probabilities.

    `params` are the user's; `request` has what the runner should make of them. The output's text
    continues the prompt's, unless the prompt `is_source`, which an encoder reads.
    """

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
        super().__init__(request, max_len, params.num_beams)
        self.params = params
        self._end_tokens, self._tokenizer = end_tokens, tokenizer
        self._prompt_len = len(request.prompt_token_ids) - is_source  # less the decoder's start
        before = () if is_source else request.prompt_token_ids
        self._text = tokenizer and TextStream(tokenizer, params.stop, params.min_tokens, before)
        self._output: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._prompt_logprobs: list[TokenLogprobs] = []
        self._finish_reason: FinishReason | None = None
        self._delivered = 0  # tokens that deltas have carried

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        reason = output.finish_reasons.get(runner_id)
        if output.prompt_logprobs:
            self._prompt_logprobs += output.prompt_logprobs.get(runner_id, ())
        if reason == "error":
            return self._finish(reason, output.errors[runner_id])
        if self._text and (self.streams or self.params.stop):
            for count, token in enumerate(sampled, 1):
                if token not in self._end_tokens and self._text.push(token):
                    sampled, reason = sampled[:count], "stop"
                    break
        if sampled:
            run.tokens += sampled
            self._output += sampled
            if self.params.num_logprobs is not None:
                accepted = output.accepted_logprobs.get(runner_id, ())
                self._logprobs += [*accepted, output.logprobs[runner_id]][: len(sampled)]
        return None if reason is None else self._finish(reason)

    def reusable_tokens(self, run: TokenRun) -> int:
        scored = len(self._prompt_logprobs)
        unscored = len(self.request.prompt_token_ids) - 1 - scored
        if self.params.prompt_logprobs is not None and unscored:
            return scored  # a cached position gives no logits
        return super().reusable_tokens(run)

    def resume(self, computed: int) -> None:
        del self._prompt_logprobs[computed:]

    def take_delta(self, index: int) -> Delta:
        tokens, self._delivered = self._output[self._delivered :], len(self._output)
        text = self._text.take() if self._text else None
        return Delta(index, tokens, text, self._result(self._finish_reason))

    def _finish(self, reason: FinishReason, error: str | None = None) -> list[TokenRun]:
        self._finish_reason, self.error = reason, error
        if self._text:
            ended_by_token = bool(self._output) and self._output[-1] in self._end_tokens
            self._text.finish(self._output[:-1] if ended_by_token else self._output)
        return []

    def _result(self, reason: FinishReason | None) -> Result | None:
        if reason is None:
            return None
        logprobs, top = _unzip(self._logprobs, self.params.num_logprobs)
        prompt_logprobs, prompt_top = _unzip(self._prompt_logprobs, self.params.prompt_logprobs)
        return Result(
            token_ids=self._output,
            text=self._text.text if self._text else None,
            finish_reason=reason,
            logprobs=logprobs,
            top_logprobs=top,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top,
            error=self.error,
            prompt_tokens=self._prompt_len,
            top_tokens=self._spelled(top),
            prompt_top_tokens=self._spelled(prompt_top),
        )

    def _spelled(self, top: list[dict[int, float]] | None) -> list[list[str]] | None:
        if top is None or self._tokenizer is None:
            return None
        spelling = cache(self._tokenizer.spelling)
        return [list(map(spelling, alternatives)) for alternatives in top]


def _unzip(
    entries: list[TokenLogprobs], alternatives: int | None
) -> tuple[list[float] | None, list[dict[int, float]] | None]:
    if alternatives is None:
        return None, None
    most = None if alternatives == -1 else alternatives
    top = [dict(list(entry.top.items())[:most]) for entry in entries]
    return [entry.logprob for entry in entries], top if alternatives else None
