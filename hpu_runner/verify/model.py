"""A model's results on a back end, against the same requests on `reference`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpu_runner.config import RunnerConfig
from hpu_runner.engine.engine import Engine
from hpu_runner.engine.results import Result
from hpu_runner.errors import DeviceError
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.info import ModelInfo
from hpu_runner.verify.precision import rounding
from hpu_runner.verify.report import Check, judged

_NEW_TOKENS = 12
_LONGEST_PROMPT = 700  # the reference is slow
# Logits reach about 32, and what a model's layers add to their error comes to about 4 roundings.
_LOGIT_ROUNDINGS = 32 * 4
_POOLED_ROUNDINGS = 16
# A near tie in a router sends a token to another expert, which is no small change.
_REROUTED_SHARE = 0.1
_TEXTS = ("Tides", "The moon pulls on the sea.", "Bread rises when yeast has sugar to feed on.")


class Workload:
    """Requests that fit the limits, and bring about chunks, mixed steps and prefix hits."""

    def __init__(self, config: RunnerConfig, info: ModelInfo) -> None:
        """`config` is resolved."""
        assert config.max_model_len and config.block_size and config.num_blocks
        self._info, self._unit = info, rounding(config.dtype, config.quantization)
        room = min(config.max_model_len, config.num_blocks * config.block_size)
        new_tokens = max(1, min(_NEW_TOKENS, room // 2 - 1))
        self._greedy = SamplingParams(
            max_tokens=new_tokens, ignore_eos=True, logprobs=min(20, info.vocab_size)
        )
        budget, block = config.max_num_batched_tokens, config.block_size
        longest = budget - 1 if info.has_source else budget + block + 3
        longest = max(1, min(longest, room - new_tokens - 1, _LONGEST_PROMPT))

        def tokens(count: int) -> list[int]:
            return list(map(int, random.integers(info.vocab_size, size=min(count, longest))))

        # A text is read in one step. At worst each character is a token, and a pair adds four.
        characters = min(room, budget) if info.job == "embed" else min(room, budget) // 2
        self._texts = [text[: max(1, characters - 4)] for text in _TEXTS]

        random = np.random.default_rng(0)
        long = tokens(longest)
        shares_a_block = (long[: block + 1] + tokens(4))[:longest]
        self._prompts = [tokens(1), tokens(7), long, tokens(block), tokens(29), shares_a_block]

    def run(self, engine: Engine) -> list[Result] | list[list[float]]:
        if self._info.job == "generate":
            return _served(engine.generate(self._prompts, self._greedy))
        if self._info.job == "embed":
            return [_value(x.embedding, x.error) for x in engine.embed(self._texts, truncate=True)]
        scores = engine.rerank(self._texts[0], self._texts, truncate=True)
        return [_value(None if x.score is None else [x.score], x.error) for x in scores]

    def exercise(self, engine: Engine) -> None:
        """Reach the shapes that only the sampler's options bring."""
        if self._info.job != "generate":
            return
        plain = self._greedy.replace(logprobs=None, max_tokens=min(4, self._greedy.max_tokens))
        options = [
            plain,
            plain.replace(temperature=0.8, seed=1),
            plain.replace(temperature=1.0, top_k=5, top_p=0.9, min_p=0.01, seed=2),
            plain.replace(repetition_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.5),
            plain.replace(logit_bias={0: 2.0}, allowed_token_ids=(0, 1)),
            plain.replace(prompt_logprobs=None if self._info.has_source else 1),
        ]
        _served(engine.generate(self._prompts[1:2] * len(options), options))
        for params in options:
            _served(engine.generate(self._prompts[:1], params))

    def compare(self, actual: Sequence[object], expected: Sequence[object]) -> list[Check]:
        if self._info.job == "generate":
            pairs = zip(actual, expected, strict=True)
            results = [(a, e) for a, e in pairs if isinstance(a, Result) and isinstance(e, Result)]
            reroutes = self._info.num_experts and self._unit > rounding("float32")
            excused = _REROUTED_SHARE if reroutes else 0.0
            return compare_tokens(results, _LOGIT_ROUNDINGS * self._unit, excused)
        got, wanted = np.array(actual), np.array(expected)
        # A score is a logit, whose error does not shrink when it happens to be near 0.
        size = max(np.abs(wanted).max(), float(self._info.job == "rerank"))
        error, tolerance = float(np.abs(got - wanted).max() / size), _POOLED_ROUNDINGS * self._unit
        detail = f"{len(got)} texts: error {error:.1e}, and {tolerance:.1e} is allowed"
        name = "embeddings" if self._info.job == "embed" else "scores"
        return [judged(name, error <= tolerance, detail, error=error, tolerance=tolerance)]


def compare_tokens(
    pairs: Sequence[tuple[Result, Result]], tolerance: float, excused: float = 0.0
) -> list[Check]:
    """Each greedy result beside the reference's, up to the first token in which they differ.

    That is a near tie if the reference puts the two within `tolerance` of each other. A share
    `excused` of the positions may be further off than that, in token or in log-probability.
    """
    errors, near_ties, wrong = [], 0, []
    for index, (actual, expected) in enumerate(pairs):
        assert actual.logprobs and expected.top_logprobs
        steps = zip(actual.token_ids, expected.token_ids, expected.top_logprobs, strict=True)
        for step, (token, wanted, top) in enumerate(steps):
            if token == wanted:
                errors.append(abs(actual.logprobs[step] - top[token]))
                continue
            if top[wanted] - top.get(token, -np.inf) <= tolerance:
                near_ties += 1
            else:
                wrong.append(f"token {step} of request {index} is {token}, not {wanted}")
            break
    equal, error = len(errors), float(np.max(errors, initial=0))
    far = sum(not each <= tolerance for each in errors)
    rerouted = len(wrong) + far <= excused * (equal + near_ties + len(wrong))
    tokens = "; ".join([f"{equal} equal in {len(pairs)} requests", *wrong])
    if near_ties:
        tokens += f"; {near_ties} parted at a near tie"
    logprobs = f"largest difference {error:.1e}, and {tolerance:.1e} is allowed"
    excuse = "; few enough to be near ties between experts"
    tokens += excuse if wrong and rerouted else ""
    logprobs += f"; {far} beyond that{excuse}" if far and rerouted else ""
    tokens_pass = equal > 0 and (rerouted or not wrong)
    return [
        judged("greedy tokens", tokens_pass, tokens, equal=equal, near_ties=near_ties),
        judged(
            "log-probabilities", rerouted or not far, logprobs, error=error, tolerance=tolerance
        ),
    ]


def reference_config(config: RunnerConfig) -> RunnerConfig:
    """The same weights on one rank, with every prompt whole and nothing shared."""
    assert config.max_model_len
    length = min(config.max_model_len, 2 * _LONGEST_PROMPT)
    return RunnerConfig(
        model=config.model,
        backend="reference",
        dtype=config.dtype,
        max_model_len=config.max_model_len,
        max_num_batched_tokens=2 * length,
        block_size=16,
        num_blocks=2 * length // 16 + 16,
        enable_prefix_caching=False,
    )


def _served(results: list[Result]) -> list[Result]:
    if errors := [result.error for result in results if result.error]:
        raise DeviceError(f"a request failed: {errors[0]}")
    return results


def _value(values: list[float] | None, error: str | None) -> list[float]:
    if values is None:
        raise DeviceError(f"a request failed: {error}")
    return values
