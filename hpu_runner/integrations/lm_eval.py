"""The model `hpu-runner` of lm-evaluation-harness. Importing this module registers it."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import lm_eval.models  # noqa: F401  (it registers its own models only while there are none)
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from hpu_runner import ConfigError, Engine, ModelError, RequestError, SamplingParams

_PAIRS_AT_ONCE = 256  # between updates of the progress bar
_TokenPair = tuple[tuple[str, str] | None, list[int], list[int]]  # (cache key, context, the rest)


@register_model("hpu-runner")
class HpuRunnerLM(TemplateLM):
    """Tokenizes and truncates as the harness's transformers model does.

    `--model_args` takes `RunnerConfig`'s keys, and `lora`, an adapter's folder.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        pretrained: str | None = None,
        lora: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        batch_size: object = None,  # the harness sends these four, and the engine needs none
        max_batch_size: object = None,
        device: object = None,
        trust_remote_code: object = None,  # for a dataset; no checkpoint's code is ever run
        **settings: Any,
    ) -> None:
        super().__init__()
        if not (name := model or pretrained):
            raise ConfigError("give the model, as in --model_args model=NAME")
        self._lora = lora and "lora"
        implied = {"max_model_len": max_length, "lora_modules": lora and {"lora": lora}}
        self.engine = Engine.from_pretrained(name, **implied | settings)
        if (tokenizer := self.engine.tokenizer) is None:
            raise ModelError(f"{name} has no tokenizer")
        self._tokenizer, self.max_gen_toks = tokenizer, max_gen_toks
        assert self.engine.config.max_model_len
        self.max_length = self.engine.config.max_model_len

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.bos_token_id
        if (token := self.eot_token_id if start is None else start) is None:
            raise ModelError("the tokenizer has neither a start token nor an end token")
        return token

    @property
    def tokenizer_name(self) -> str:
        """Part of the key under which the harness caches rendered chats."""
        config = self.engine.config
        named = repr((config.model, config.revision, config.chat_template))
        return hashlib.sha256(named.encode()).hexdigest()[:16]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:  # a rendered chat has its start token already
            start = self._tokenizer.decode([self.prefix_token_id], skip_special_tokens=False)
            add_special_tokens = not string.startswith(start)
        return self._tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        params = SamplingParams(continue_final_message=not add_generation_prompt)
        return self._tokenizer.render_chat(chat_history, params)

    def _loglikelihood_tokens(
        self, requests: Sequence[_TokenPair], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        scores: dict[int, tuple[float, bool]] = {}
        # Sorted, contexts that start alike follow one another while their blocks are cached.
        order = sorted(range(len(requests)), key=lambda index: requests[index][1])
        with tqdm(total=len(order), desc="Scoring", disable=disable_tqdm) as bar:
            for start in range(0, len(order), _PAIRS_AT_ONCE):
                some = order[start : start + _PAIRS_AT_ONCE]
                pairs = (self._truncated(*requests[index][1:]) for index in some)
                results = self.engine.score(pairs, lora=self._lora)
                for index, result in zip(some, results, strict=True):
                    if result.logprob is None or result.greedy is None:
                        raise RequestError(f"request {index}: {result.error}")
                    scores[index] = result.logprob, result.greedy
                    if key := requests[index][0]:
                        self.cache_hook.add_partial("loglikelihood", key, scores[index])
                bar.update(len(some))
        return [scores[index] for index in range(len(requests))]

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows = [list(self._windows(request.args[0])) for request in requests]
        flat = [window for each in windows for window in each]
        scores = iter(self._loglikelihood_tokens(flat, disable_tqdm))
        return [sum(next(scores)[0] for _ in each) for each in windows]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        params = [self._sampling_params(request.args[1]) for request in requests]
        prompts = (
            self.tok_encode(request.args[0])[own.max_tokens - self.max_length :]
            for request, own in zip(requests, params, strict=True)
        )
        texts = [""] * len(requests)
        deltas = self.engine.stream(prompts, params, partial=False)
        for delta in tqdm(deltas, total=len(texts), desc="Generating", disable=disable_tqdm):
            assert delta.result is not None
            if delta.result.error:
                raise RequestError(f"request {delta.index}: {delta.result.error}")
            texts[delta.index] = text = delta.result.text or ""
            self.cache_hook.add_partial("generate_until", requests[delta.index].args, text)
        return texts

    def _truncated(self, context: list[int], rest: list[int]) -> tuple[list[int], list[int]]:
        """The last token is never run, so a pair can be one longer than the model."""
        return context[-max(self.max_length + 1 - len(rest), 1) :], rest

    def _windows(self, text: str) -> Iterator[_TokenPair]:
        tokens, first = self.tok_encode(text), self.prefix_token_id
        for window in utils.get_rolling_token_windows(tokens, first, self.max_length, 1):
            context, rest = utils.make_disjoint_window(window)
            yield None, context, rest

    def _sampling_params(self, asked: dict[str, Any]) -> SamplingParams:
        options = dict(normalize_gen_kwargs(asked, self.max_gen_toks))
        max_tokens, stops = options.pop("max_gen_toks"), options.pop("until")
        if max_tokens >= self.max_length:
            raise RequestError(f"max_gen_toks should be under max_model_len ({self.max_length})")
        if options.pop("do_sample"):
            # The harness seeds `random`, so that a run can be repeated.
            options = {"temperature": 1.0, "seed": random.getrandbits(63)} | options
        stop = tuple(filter(None, stops))
        return SamplingParams(max_tokens=max_tokens, stop=stop, lora=self._lora, **options)
