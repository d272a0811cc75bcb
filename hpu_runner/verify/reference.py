"""The model on `reference`: exact, and then disturbed, to learn how its results respond."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hpu_runner.config import RunnerConfig
from hpu_runner.forward_meta.meta import Floats
from hpu_runner.model_runner.batch import Request, TokenLogprobs
from hpu_runner.model_runner.runner import ModelRunner
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.verify.noise import Noise, row_sizes, wrap_ops
from hpu_runner.verify.precision import precision_of
from hpu_runner.verify.predictions import REPORTED, Prediction, Transcript, differences
from hpu_runner.verify.routers import Mask, watch_routers
from hpu_runner.verify.steps import pool, run_whole

SCALE_CHANGE = 0.05
_SUSPECT = 2.0  # times the median error under noise
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Sensitivity:
    """How far each disturbance moves the reference's results. P: predictions, or pooled texts."""

    to_rounding: Floats  # [P, n] noise of the size of the precision's rounding errors
    to_scale: Floats  # [P, n] every attention scale larger by SCALE_CHANGE
    to_rerouting: (
        Floats  # [P, n] the other expert, at the near ties where the back end may have had it
    )
    router_ties: Mask  # [P] whether the token that predicts is itself at such a tie


def expect_predictions(
    config: RunnerConfig, transcripts: Sequence[Transcript]
) -> tuple[list[Prediction], Sensitivity]:
    """The transcripts' predictions, end to end, made again from the same tokens."""
    lengths = [len(each.prompt) + len(each.output) for each in transcripts]
    with closing(_Reference(config, lengths)) as reference:
        exact, exact_logits = reference.predict(transcripts)
        with reference.noise.of(reference.precision):
            noisy, noisy_logits = reference.predict(transcripts)
        to_rounding = differences(noisy, exact)
        logits = list(zip(reference.routers, exact_logits, noisy_logits, strict=True))
        predicting = _predicting_tokens(transcripts)

        # Where a prediction is as close as rounding leaves it, the back end had the same experts.
        actual = [prediction for each in transcripts for prediction in each.predictions]
        errors = row_sizes(differences(actual, exact))[:, 0]
        suspect = np.ones(sum(lengths), np.bool_)
        suspect[predicting] = errors > _SUSPECT * np.median(row_sizes(to_rounding))
        for router, plain, disturbed in logits:
            router.reroute(suspect & router.near_ties(plain, disturbed, plain), plain)
        rerouted = reference.predict(transcripts)[0] if logits else exact
        ties = np.zeros(len(exact), np.bool_)
        for router, plain, disturbed in logits:
            ties |= router.near_ties(plain, disturbed, router.logits)[predicting]
    with closing(_Reference(config, lengths, 1 + SCALE_CHANGE)) as reference:
        # Or it would tip the same ties as rounding does, and rounding would pass for a scale.
        for router, plain in zip(reference.routers, exact_logits, strict=True):
            router.hold(plain)
        scaled, _ = reference.predict(transcripts)
    to_scale, to_rerouting = differences(scaled, exact), differences(rerouted, exact)
    return exact, Sensitivity(to_rounding, to_scale, to_rerouting, ties)


def expect_pooled(config: RunnerConfig, prompts: list[list[int]]) -> tuple[Floats, Sensitivity]:
    """[prompts, n]: embeddings or scores."""
    lengths = list(map(len, prompts))
    with closing(_Reference(config, lengths)) as reference:
        exact = pool(reference.runner, prompts)
        with reference.noise.of(reference.precision):
            # A single score says little of the noise's size, so it is drawn several times.
            noise = np.hstack([pool(reference.runner, prompts) - exact for _ in range(3)])
    with closing(_Reference(config, lengths, 1 + SCALE_CHANGE)) as reference:
        scaled = pool(reference.runner, prompts)
    no_ties = np.zeros(len(exact), np.bool_)
    return exact, Sensitivity(noise, scaled - exact, np.zeros_like(exact), no_ties)


class _Reference:
    """`config`'s model on one rank, with room for requests of `lengths` in one step."""

    def __init__(self, config: RunnerConfig, lengths: Sequence[int], scale: float = 1.0) -> None:
        """`scale` multiplies every attention scale."""
        self.precision = precision_of(config.dtype, config.quantization, config.kv_cache_dtype)
        self._blocks_each = max(lengths) // _BLOCK_SIZE + 1
        self.runner = ModelRunner(
            RunnerConfig(
                model=config.model,
                revision=config.revision,
                backend="reference",
                dtype=config.dtype,
                max_model_len=config.max_model_len,
                max_num_seqs=len(lengths),
                max_num_batched_tokens=sum(lengths) + len(lengths),
                block_size=_BLOCK_SIZE,
                num_blocks=len(lengths) * self._blocks_each,
                lora_modules=config.lora_modules,
            )
        )
        backend = self.runner.backend
        for kind in ("attention", "latent_attention"):
            wrap_ops(backend, kind, lambda make, x: make(replace(x, scale=scale * x.scale)))
        self.noise, self.routers = Noise(backend), watch_routers(backend)
        self.runner.load_model()
        self.runner.allocate_cache()

    def close(self) -> None:
        self.runner.close()

    def predict(self, transcripts: Sequence[Transcript]) -> tuple[list[Prediction], list[Floats]]:
        """The predictions, and each router's logits."""
        start = self.runner.model_info.decoder_start_token_id
        by_request = self._score(transcripts) if start is None else self._decode(transcripts, start)
        predictions = [
            Prediction(entry.logprob, entry.top)
            for transcript, entries in zip(transcripts, by_request, strict=True)
            for entry in entries[-len(transcript.predictions) :]
        ]
        return predictions, [router.logits for router in self.routers]

    def _score(self, transcripts: Sequence[Transcript]) -> list[list[TokenLogprobs]]:
        """In one prefill, which logits no mistake with the decode steps that it is held against."""
        params = SamplingParams(max_tokens=1, prompt_logprobs=REPORTED)
        requests = [
            Request(
                str(index),
                each.prompt + each.output,
                params.replace(lora=each.lora),
                self._blocks(index),
            )
            for index, each in enumerate(transcripts)
        ]
        scored = run_whole(self.runner, requests).prompt_logprobs
        return [scored[request.request_id] for request in requests]

    def _decode(self, transcripts: Sequence[Transcript], start: int) -> list[list[TokenLogprobs]]:
        """An encoder-decoder model scores no prompt, so each step allows only the next token."""
        entries: list[list[TokenLogprobs]] = [[] for _ in transcripts]
        for done in range(max(len(each.output) for each in transcripts)):
            requests = [
                Request(
                    str(index),
                    [*each.prompt, start],
                    SamplingParams(allowed_token_ids=(each.output[done],), logprobs=REPORTED),
                    self._blocks(index),
                    output_token_ids=each.output[:done],
                    num_computed_tokens=done and len(each.prompt) + done,
                )
                for index, each in enumerate(transcripts)
                if done < len(each.output)
            ]
            for name, entry in run_whole(self.runner, requests).logprobs.items():
                entries[int(name)].append(entry)
        return entries

    def _blocks(self, index: int) -> range:
        return range(index * self._blocks_each, (index + 1) * self._blocks_each)


def _predicting_tokens(transcripts: Sequence[Transcript]) -> NDArray[np.intp]:
    """[P]: the token that makes each prediction, among all the transcripts' tokens end to end."""
    ends = np.cumsum([len(each.prompt) + len(each.output) for each in transcripts]) - 1
    counts = [len(each.predictions) for each in transcripts]
    return np.concatenate([np.arange(end - n, end) for end, n in zip(ends, counts, strict=True)])
