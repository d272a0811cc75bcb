"""Makes a task of what a user asks for, or refuses it before it can touch its neighbours."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from hpu_runner.engine.adapters import AdapterNames
from hpu_runner.engine.beam_search import BeamSearch, beam_step_params
from hpu_runner.engine.block_pool import BlockPool
from hpu_runner.engine.chat_template import CHAT_OPTIONS, ChatTemplate, read_own_template
from hpu_runner.engine.constrained import ConstrainedGeneration
from hpu_runner.engine.generation import Generation
from hpu_runner.engine.model_defaults import SamplingDefaults
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.sampling_params import SamplingParams, constraint_kind
from hpu_runner.text.structured.compiler import Compiler
from hpu_runner.text.structured.definition import Definition
from hpu_runner.text.structured.spellings import speller_of
from hpu_runner.text.tokenizer import Tokenizer, check_text

if TYPE_CHECKING:
    from hpu_runner.model_runner.runner import ModelRunner

T = TypeVar("T")
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]  # text, token ids or chat messages

# A text with more than this for each token of `max_model_len` is not worth tokenizing.
MAX_CHARACTERS_PER_TOKEN = 128
# Running requests wait while a new one is rendered and tokenized.
MAX_MESSAGES = 2**16
MAX_BAD_WORD_CHARACTERS = 2**18
_NOT_A_PROMPT = "a prompt should be text, a list of token ids or a list of chat messages"


class Intake:
    """The way in for requests: applies the checkpoint's template, tokenizer and defaults.

    Each method raises `RequestError` for a request that could not run.
    """

    def __init__(self, runner: ModelRunner, pool: BlockPool, adapters: AdapterNames) -> None:
        self._adapters = adapters
        assert runner.config.max_model_len is not None
        self.max_model_len = runner.config.max_model_len
        self._max_characters = self.max_model_len * MAX_CHARACTERS_PER_TOKEN
        self._runner, self._info, self._pool = runner, runner.model_info, pool
        self.longest = pool.retention.longest(pool.num_blocks, self.max_model_len)
        folder, job = runner.model_folder, self._info.job
        self._tokenizer = tokenizer = Tokenizer.find(folder)
        own_template = read_own_template(runner.config.chat_template)
        self.chat_template = (
            ChatTemplate(folder, tokenizer, self._max_characters, own_template)
            if tokenizer
            else None
        )
        self._compiler = Compiler(tokenizer, self._info.vocab_size) if tokenizer else None
        apply = runner.config.generation_config == "auto"
        self._defaults = SamplingDefaults(folder, apply=apply) if job == "generate" else None

    @property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before every text."""
        return self._tokenizer.frame[0] if self._tokenizer else []

    def close(self) -> None:
        if self.chat_template:
            self.chat_template.close()
        if self._compiler:
            self._compiler.close()

    def tokenizer_for(self, what: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{what} needs a tokenizer, and this model has no tokenizer.json")
        return self._tokenizer

    def token_bytes(self, token: int) -> bytes:
        """Its text in the middle of others, also where that is only a part of a character."""
        if self._tokenizer is None:
            return f"token_id:{token}".encode()
        text = self._tokenizer.spelling(token)
        if "\ufffd" in text and (spell := speller_of(self._tokenizer)):
            return spell(self._tokenizer.piece(token) or "")
        return text.encode()

    def generation(self, prompt: Prompt, params: SamplingParams) -> Generation:
        params = self._adapters.for_runner(params)
        tokens = self.prompt_tokens(prompt, params)
        if not params.model_fields_set.isdisjoint(CHAT_OPTIONS):
            params = params.replace(**dict.fromkeys(CHAT_OPTIONS))
        if self._defaults:
            params = self._defaults.fill(params)
        is_source = self._info.has_source
        if self._info.decoder_start_token_id is not None:
            tokens.append(self._info.decoder_start_token_id)
        eos = () if params.ignore_eos else self._info.eos_token_ids
        ends = frozenset((*eos, *params.stop_token_ids))
        max_len = min(len(tokens) + params.max_tokens, self.max_model_len)

        if params.num_beams > 1:
            step_params = beam_step_params(params, ends, self._info.vocab_size)
            self._checked(Request("", tokens, params.replace(num_beams=1)))
            self._check_beams_fit(params.num_beams, len(tokens), max_len)
            request = Request("", tokens, step_params)
            return BeamSearch(request, params, max_len, ends, self._tokenizer, is_source=is_source)

        kind = constraint_kind(params)
        unconstrained = params.replace(**{kind: None}) if kind else params
        request = self._checked(Request("", tokens, self._without_text(unconstrained)))
        # As in the runner, a request ends for length when it has filled the cache.
        max_len = min(max_len, self.longest + 1)
        if kind is None:
            return Generation(request, params, max_len, ends, self._tokenizer, is_source=is_source)

        tokenizer = self.tokenizer_for(kind)
        assert self._compiler is not None
        task = ConstrainedGeneration(request, params, max_len, ends, tokenizer, is_source=is_source)
        after_space = tokenizer.drops_space_after(() if is_source else tokens)
        compiled = self._compiler.compile(Definition.of(params, kind, after_space=after_space))
        task.obey(kind, compiled, self._info.vocab_size)
        return task

    def prompt_tokens(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            tokens = self._chat_tokens(prompt, params)
        elif chat_option := next((key for key in CHAT_OPTIONS if getattr(params, key)), None):
            raise RequestError(f"{chat_option} is for the chat template, and this is no chat")
        elif isinstance(prompt, str):
            tokenizer = self.tokenizer_for("a text prompt")
            tokens = tokenizer.encode(self.bounded(prompt)) if prompt else []
        else:
            tokens = token_ids(prompt)
        if not tokens:
            raise RequestError("the prompt is empty")
        return tokens

    def _chat_tokens(self, messages: Sequence[object], params: SamplingParams) -> list[int]:
        tokenizer = self.tokenizer_for("a chat")
        assert self.chat_template is not None
        if len(messages) > MAX_MESSAGES:
            raise RequestError(f"a chat can have {MAX_MESSAGES:,} messages at most")
        text = self.chat_template.render(messages, params)
        return tokenizer.encode(text, add_special_tokens=False)

    def bounded(self, text: object, truncate: bool = False) -> str:
        if not isinstance(text, str):
            raise RequestError(f"expected text, got {type(text).__name__}")
        if len(text) > self._max_characters and not truncate:
            raise RequestError(
                f"a text of {len(text)} characters is too long: "
                f"max_model_len is {self.max_model_len} tokens"
            )
        if self._tokenizer and self._tokenizer.truncation_side == "left":
            return text[-self._max_characters :]
        return text[: self._max_characters]

    def _without_text(self, params: SamplingParams) -> SamplingParams:
        """The runner knows tokens only."""
        if not params.stop and not params.bad_words:
            return params
        tokenizer = self.tokenizer_for("stop" if params.stop else "bad_words")
        for stop in params.stop:
            check_text(stop)
        if sum(map(len, params.bad_words)) > MAX_BAD_WORD_CHARACTERS:
            raise RequestError(f"bad_words can have {MAX_BAD_WORD_CHARACTERS:,} characters in all")
        banned = (*params.bad_words_token_ids, *tokenizer.encode_bad_words(params.bad_words))
        return params.replace(stop=(), bad_words=(), bad_words_token_ids=banned)

    def request(self, tokens: list[int], params: SamplingParams) -> Request:
        """A request that generates nothing, under the user's name for its adapter."""
        return self._checked(Request("", tokens, self._adapters.for_runner(params)))

    def _checked(self, request: Request) -> Request:
        self._runner.check_request(request)
        return request

    def _check_beams_fit(self, beams: int, prompt_len: int, max_len: int) -> None:
        config, pool = self._runner.config, self._pool
        slots, budget = config.max_num_seqs, config.max_num_batched_tokens
        if beams > slots:
            raise RequestError(f"num_beams ({beams}) exceeds max_num_seqs ({slots})")
        # After a preemption, each beam may have to read a source text again, or fill its windows.
        apart = self._info.has_source or pool.retention.slides
        shared = 0 if apart else prompt_len // pool.block_size
        needed = shared + beams * (pool.retention.blocks_for(max_len - 1, budget) - shared)
        if needed > pool.num_blocks:
            raise RequestError(
                f"{beams} beams of up to {max_len} tokens need {needed} KV blocks, and only "
                f"{pool.num_blocks} exist: lower max_tokens or raise num_blocks"
            )


def token_ids(prompt: Any) -> list[int]:
    try:
        if isinstance(prompt, bytes | Mapping | set) or bool in set(map(type, prompt)):
            raise RequestError(_NOT_A_PROMPT)
        return list(map(operator.index, prompt))
    except TypeError:
        raise RequestError(_NOT_A_PROMPT) from None


def or_refusal(make: Callable[..., T], *arguments: object) -> T | RequestError:
    try:
        return make(*arguments)
    except RequestError as error:
        return error
