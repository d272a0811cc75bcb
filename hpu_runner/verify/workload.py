"""The requests of the model check: real text, cut to fit the runner's limits."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice

from hpu_runner.config import RunnerConfig
from hpu_runner.engine.engine import Engine
from hpu_runner.engine.results import Result
from hpu_runner.errors import DeviceError
from hpu_runner.model_runner.cache_shape import CacheShape
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.info import ModelInfo
from hpu_runner.text.structured.spellings import speller_of
from hpu_runner.text.tokenizer import Tokenizer
from hpu_runner.verify.predictions import REPORTED, Prediction, Transcript

_NEW_TOKENS = 24
_LONGEST_PROMPT = 700  # the reference is slow
_LONGEST_POOLED = 96
_PATTERN = "[q-z]*"


@dataclass(frozen=True)
class Text:
    """The package's passages as token ids: for each, all of them with that one first."""

    tokens: list[list[int]]
    origin: str  # for the report
    can_constrain: bool = False  # whether the tokenizer serves structured output

    @classmethod
    def for_model(cls, checkpoint: Checkpoint) -> Text:
        passages = files(__package__).joinpath("passages.txt").read_text("utf-8").split("\n\n")
        texts = ["\n\n".join(passages[at:] + passages[:at]) for at in range(len(passages))]
        if tokenizer := Tokenizer.find(checkpoint.folder):
            tokens = [tokenizer.encode(text) for text in texts]
            return cls(tokens, "built-in passages", speller_of(tokenizer) is not None)
        size = checkpoint.info.vocab_size
        tokens = [[byte % size for byte in text.encode()] for text in texts]
        return cls(tokens, "built-in passages, their bytes as token ids: there is no tokenizer")


def _room(config: RunnerConfig, *, table_per_group: bool) -> int:
    """The most tokens that one request can have. `config` is a started runner's."""
    assert config.max_model_len and config.num_blocks
    retention = CacheShape(
        Checkpoint.open(config.model, config.revision), table_per_group
    ).retention(config)
    return retention.longest(config.num_blocks, config.max_model_len)


def pooling_prompts(config: RunnerConfig, text: Text) -> list[list[int]]:
    """Prompts for a model that embeds or reranks: each passage's start, at three lengths."""
    room = _room(config, table_per_group=False)
    longest = min(room, config.max_num_batched_tokens, _LONGEST_POOLED)
    return [tokens[: max(1, longest // part)] for tokens in text.tokens for part in (1, 2, 5)]


class Workload:
    """Requests for a model that generates. They bring about chunks, mixed steps and prefix hits."""

    def __init__(self, engine: Engine, info: ModelInfo, text: Text) -> None:
        config = engine.config
        assert config.block_size
        self._engine, self._has_source = engine, info.has_source
        self._loras = [*config.lora_modules, None]
        self._can_constrain = text.can_constrain
        room = _room(config, table_per_group=True)
        new_tokens = max(1, min(_NEW_TOKENS, room // 2 - 1))
        self._greedy = SamplingParams(
            max_tokens=new_tokens, ignore_eos=True, logprobs=min(REPORTED, info.vocab_size)
        )
        budget, block = config.max_num_batched_tokens, config.block_size
        longest = budget - 1 if info.has_source else budget + block + 3
        longest = max(1, min(longest, room - new_tokens - 1, _LONGEST_PROMPT))
        lengths = zip(text.tokens, (longest, 1, 7, block, 29), strict=False)
        self._prompts = [tokens[: min(length, longest)] for tokens, length in lengths]
        self._shares_a_block = (self._prompts[0][: block + 1] + text.tokens[-1][1:5])[:longest]
        if config.speculative_method:  # n-grams have something to draft only where a text repeats
            self._prompts.append((text.tokens[1][:5] * 6)[:longest])

    def serve(self) -> list[Transcript]:
        """Score each prompt, and continue it greedily. Any adapters and the base take turns."""
        scoring = self._greedy
        if not self._has_source:
            scoring = scoring.replace(prompt_logprobs=scoring.logprobs)
        # A prompt that is scored is computed whole, so the one that can hit the cache is not.
        prompts = [*self._prompts, self._shares_a_block]
        loras = [*islice(cycle(self._loras), len(self._prompts)), self._loras[0]]
        options = [scoring] * len(self._prompts) + [self._greedy]
        params = [each.replace(lora=lora) for each, lora in zip(options, loras, strict=True)]
        return list(map(_transcript, prompts, self._generate(prompts, params), loras))

    def exercise(self) -> None:
        """Reach the shapes that only the sampler's options bring."""
        plain = self._greedy.replace(logprobs=None, max_tokens=min(4, self._greedy.max_tokens))
        options = [
            plain,
            plain.replace(temperature=0.8, seed=1),
            plain.replace(temperature=1.0, top_k=5, top_p=0.9, min_p=0.01, seed=2),
            plain.replace(repetition_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.5),
            plain.replace(logit_bias={0: 2.0}, allowed_token_ids=(0, 1)),
            plain.replace(prompt_logprobs=None if self._has_source else 1),
        ]
        self._generate([self._prompts[2]] * len(options), options)
        for params in options:
            self._generate([self._prompts[1]], [params])
        if self._can_constrain:  # its mask comes in an upload of its own, while the model runs
            masked = plain.replace(regex=_PATTERN, temperature=1.0, seed=3)
            result, _ = self._generate([self._prompts[2]] * 2, [masked, plain])
            if not re.fullmatch(_PATTERN, result.text or ""):
                raise DeviceError(f"{result.text!r} was sampled under the regex {_PATTERN}")

    def _generate(self, prompts: list[list[int]], params: list[SamplingParams]) -> list[Result]:
        results = self._engine.generate(prompts, params)
        if errors := [result.error for result in results if result.error]:
            raise DeviceError(f"a request failed: {errors[0]}")
        return results


def _transcript(prompt: list[int], result: Result, lora: str | None) -> Transcript:
    assert result.logprobs and result.top_logprobs
    logprobs = [*(result.prompt_logprobs or ()), *result.logprobs]
    tops = [*(result.prompt_top_logprobs or ()), *result.top_logprobs]
    return Transcript(prompt, result.token_ids, list(map(Prediction, logprobs, tops)), lora)
