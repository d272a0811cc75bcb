"""How likely a continuation is after a context, for multiple-choice evaluation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from hpu_runner.engine.intake import Intake, token_ids
from hpu_runner.engine.task import Task, TokenRun
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request, TokenLogprobs
from hpu_runner.model_runner.retention import Retention
from hpu_runner.model_runner.sampling_params import ScoringParams

Pair = tuple[str, str] | tuple[Sequence[int], Sequence[int]]  # a context and its continuation
T = TypeVar("T")

_WORTH_A_STEP = 16  # tokens; fewer are computed again in less time than a further step takes
_MOST_IN_TURN = 8  # so that a question with many choices still runs some side by side


class Scoring(Task):
    """One pair. Its context needs no logits, so it can come from the prefix cache."""

    def __init__(self, request: Request, context_len: int) -> None:
        super().__init__(request, max_len=len(request.prompt_token_ids))
        self.first_row = context_len - 1  # whose logits score the continuation's first token
        self._scores: list[TokenLogprobs] = []
        self.values: tuple[float, bool] | None = None  # the sum, and whether each was the likeliest

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        self.error = output.errors.get(runner_id)
        if self.error is None:
            scores = self._scores
            scores += output.prompt_logprobs.get(runner_id, ())
            if self.first_row + len(scores) < len(run.tokens):
                return None  # a chunk
            self.values = math.fsum(s.logprob for s in scores), all(map(_is_greedy, scores))
        return []

    def reusable_tokens(self, run: TokenRun) -> int:
        return self.first_row + len(self._scores)

    def resume(self, computed: int) -> None:
        del self._scores[max(computed - self.first_row, 0) :]


class InTurn(Task):
    """Pairs with one context, one after another in the same blocks.

    So they also share the context's last block, which is not full and thus in no prefix cache.
    """

    def __init__(self, pairs: list[Scoring]) -> None:
        super().__init__(pairs[0].request, pairs[0].runs[0].max_len)
        self.pairs, self._turn = pairs, 0
        self.cacheable = pairs[0].first_row  # the next pair overwrites the rest

    def advance(
        self, run: TokenRun, sampled: list[int], output: ModelRunnerOutput, runner_id: str
    ) -> list[TokenRun] | None:
        if self.pairs[self._turn].advance(run, sampled, output, runner_id) is None:
            return None
        self._turn += 1
        if self._turn == len(self.pairs):
            return []
        pair = self.pairs[self._turn]
        self.request = pair.request
        return [replace(pair.runs[0], task=self, computed=pair.first_row, blocks=run.blocks.copy())]

    def reusable_tokens(self, run: TokenRun) -> int:
        return self.cacheable

    def resume(self, computed: int) -> None:
        self.pairs[self._turn].resume(computed)


def in_turns(tasks: Iterable[T], retention: Retention) -> Iterator[T | InTurn]:
    """The tasks, with neighbours joined where that pays. A window could not be moved back."""

    def shared_context(task: T) -> list[int] | None:
        if not isinstance(task, Scoring) or retention.slides:
            return None
        pays = task.first_row % retention.block_size >= _WORTH_A_STEP
        return list(task.request.prompt_token_ids[: task.first_row + 1]) if pays else None

    for context, neighbours in itertools.groupby(tasks, shared_context):
        if context is None:
            yield from neighbours
        else:
            while pairs := list(itertools.islice(neighbours, _MOST_IN_TURN)):
                yield InTurn(cast(list[Scoring], pairs))


def scoring(intake: Intake, pair: Pair, lora: str | None = None) -> Scoring:
    """The task for a pair. Its last token is only scored, and never run."""
    context, continuation = _tokens(intake, pair)
    if not context:
        raise RequestError("the context is empty, and no start token can stand in for it")
    if not continuation:
        raise RequestError("the continuation is empty")
    *prompt, last = *context, *continuation
    params = ScoringParams(first_scored=len(context), last_token=last, lora=lora)
    return Scoring(intake.request(prompt, params), len(context))


def _tokens(intake: Intake, pair: object) -> tuple[list[int], list[int]]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise RequestError("expected a pair of a context and a continuation")
    context, continuation = pair
    if isinstance(context, str) != isinstance(continuation, str):
        raise RequestError("a context and its continuation should both be text, or both token ids")
    if not isinstance(context, str):
        return token_ids(context), token_ids(continuation)

    # The texts are tokenized as one, so a token that spans their seam is the continuation's.
    tokenizer = intake.tokenizer_for("a text")
    whole = tokenizer.encode(intake.bounded(context + continuation), add_special_tokens=False)
    alone = tokenizer.encode(context, add_special_tokens=False)
    differ = (at for at, (a, b) in enumerate(zip(alone, whole, strict=False)) if a != b)
    seam = next(differ, min(len(alone), len(whole)))
    start = intake.start_tokens
    if start and whole[: len(start)] == start and seam >= len(start):
        start = []  # the text spells them itself, as a rendered chat does
    elif not start and not seam:
        named = (tokenizer.named_token_id(name) for name in ("bos_token", "eos_token"))
        start = [token for token in named if token is not None][:1]
    return start + whole[:seam], whole[seam:]


def _is_greedy(score: TokenLogprobs) -> bool:
    """Among equal logits, greedy decoding takes the one that the sampler lists first."""
    return next(iter(score.top)) == score.token_id
