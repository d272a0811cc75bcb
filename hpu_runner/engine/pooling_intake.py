"""Makes a task of each text to embed, rerank or classify."""

from __future__ import annotations

import logging
import reprlib
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from hpu_runner.engine.chat_template import ChatTemplate
from hpu_runner.engine.intake import Intake
from hpu_runner.engine.model_defaults import wants_sigmoid
from hpu_runner.engine.pooling import Finish, PoolingTask, sigmoid, softmax
from hpu_runner.engine.pooling_prompt import PoolingPrompt, pair_prompt, text_prompt
from hpu_runner.errors import ModelError, RequestError
from hpu_runner.forward_meta.meta import Floats
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.features.pooling import unit_length
from hpu_runner.model_runner.sampling_params import PoolingParams
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.files.sentence_files import (
    read_answer_tokens,
    read_default_prompt,
    read_pooling,
)
from hpu_runner.models.info import ModelInfo
from hpu_runner.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from hpu_runner.model_runner.runner import ModelRunner

MakeTask = Callable[[str], PoolingTask]  # raises `RequestError` for a text that could not run
_STATES = PoolingParams()
_PROBE_CHARACTERS = 2**20

_log = logging.getLogger("hpu_runner")


class PoolingIntake:
    """Makes the pooling jobs' tasks. Each method refuses bad options before it reads a text."""

    def __init__(self, runner: ModelRunner, intake: Intake) -> None:
        self._runner, self._intake = runner, intake
        self._info, self._folder = runner.model_info, runner.model_folder
        if self._info.job == "rerank":
            _ = self._scores_sigmoid  # its refusal and its warning belong to the start

    def embed(self, *, truncate: bool, normalize: bool, prompt_name: str | None) -> MakeTask:
        prefix, prompts = self._info.text_prefix, self._info.prompts
        if prompt_name is not None:
            if not isinstance(prompt_name, str) or prompt_name not in prompts:
                raise RequestError(
                    f"prompt_name {reprlib.repr(prompt_name)} is not among this model's: "
                    f"{', '.join(prompts) or 'it has none'}"
                )
            prefix = prompts[prompt_name]
            read_pooling(self._folder, has_prefix=bool(prefix))  # which may refuse a prefix
        finish = unit_length if normalize else _as_it_is
        return partial(self._task, self._text_prompt, prefix, [], truncate, _STATES, finish)

    def classify(self, *, truncate: bool) -> MakeTask:
        info = self._info
        exclusive = len(info.labels) > 1 and info.problem_type != "multi_label_classification"
        finish = softmax if exclusive else sigmoid
        return partial(
            self._task, self._text_prompt, info.text_prefix, [], truncate, _STATES, finish
        )

    def rerank(self, query: str, *, truncate: bool, instruction: str | None) -> MakeTask:
        prompt, params, prefix = self._pair_prompt, _STATES, self._info.text_prefix
        if self._info.is_language_model:
            params = _answer_params(self._runner.config.model, self._folder, self._info, prompt)
            prefix = read_default_prompt(self._folder)
        activation = sigmoid if self._scores_sigmoid else _as_it_is

        def finish(logits: Floats) -> Floats:
            return activation(logits[:1] - logits[1:] if len(logits) > 1 else logits)

        prefix = prefix if instruction is None else instruction
        return partial(self._task, prompt, prefix, [query], truncate, params, finish)

    def _task(
        self,
        prompt: PoolingPrompt | None,
        prefix: str,
        query: list[str],
        truncate: bool,
        params: PoolingParams,
        finish: Finish,
        text: str,
    ) -> PoolingTask:
        intake, info, limit = self._intake, self._info, self._intake.max_model_len
        tokenizer = intake.tokenizer_for("text")
        prefix, *texts = (intake.bounded(part, truncate) for part in (prefix, *query, text))
        if info.lower_case:
            prefix, texts = prefix.lower(), [part.lower() for part in texts]
        cut, types = limit if truncate else None, None
        if prompt:
            tokens = prompt.encode(prefix, texts, cut)
        else:
            tokens, types = tokenizer.encode_typed([prefix + texts[0], *texts[1:]], cut)
        if len(tokens) > limit:
            longer = f", raise that (to {info.position_limit} at most)" * (
                limit < info.position_limit
            )
            raise RequestError(
                f"the text has {len(tokens)} tokens, and max_model_len is {limit}; "
                f"shorten it{longer}, or ask to truncate"
            )
        while len(tokens) > 1 and tokens[-1] == info.pad_token_id:
            tokens.pop()
        typed = types if info.num_token_types > 1 else None
        request = Request("", tokens, params, token_type_ids=typed)
        self._runner.check_request(request)
        averages = info.pooling is not None and info.pooling.mode == "mean"
        return PoolingTask(request, finish, averages=averages and not params.answer_tokens)

    @cached_property
    def _scores_sigmoid(self) -> bool:
        return wants_sigmoid(self._folder, apply=self._runner.config.generation_config == "auto")

    @cached_property
    def _text_prompt(self) -> PoolingPrompt | None:
        template = self._intake.chat_template
        return text_prompt(self._folder, self._info, template) if template else None

    @cached_property
    def _pair_prompt(self) -> PoolingPrompt | None:
        template = self._intake.chat_template
        prompt = pair_prompt(self._folder, self._info, template) if template else None
        if prompt and prompt.is_assumed:
            _log.warning(
                "this model has no template to rerank by, so it gets Qwen3-Reranker's prompt"
            )
        return prompt


def require_job(checkpoint: Checkpoint, job: str, model: str) -> None:
    """Refuses a job that the model cannot do, before any weight is read."""
    folder, info = checkpoint.folder, checkpoint.info
    info.require(job, model)
    if job == "rerank" and info.is_language_model:
        prompt = None
        if tokenizer := Tokenizer.find(folder):
            with closing(ChatTemplate(folder, tokenizer, _PROBE_CHARACTERS)) as template:
                prompt = pair_prompt(folder, info, template)
        _answer_params(model, folder, info, prompt)


def _answer_params(
    model: str, folder: Path, info: ModelInfo, prompt: PoolingPrompt | None
) -> PoolingParams:
    """A language model scores by the tokens that its files name, or else by yes and no."""
    if prompt is None:
        raise ModelError(
            f"{model} cannot rerank: it is a {info.architecture}, made to generate, and has no "
            "chat template for a query and a document"
        )
    if named := read_answer_tokens(folder):
        tokens = [named.true_token_id, named.false_token_id]
    elif None in (tokens := [*map(prompt.tokenizer.token_id, ("yes", "no"))]):
        raise ModelError(f"{model} cannot rerank: it has no tokens for yes and no")
    return PoolingParams(answer_tokens=tuple(token for token in tokens if token is not None))


def _as_it_is(values: Floats) -> Floats:
    return values
