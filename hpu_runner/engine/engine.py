"""`Engine`: text in, text out. It drives the runner through its public methods alone."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from tqdm import tqdm

from hpu_runner.config import RunnerConfig
from hpu_runner.engine.adapters import AdapterNames
from hpu_runner.engine.answering import answer
from hpu_runner.engine.block_pool import BlockPool
from hpu_runner.engine.intake import Intake, Prompt
from hpu_runner.engine.interrupt import catching_ctrl_c
from hpu_runner.engine.loop import StepLoop
from hpu_runner.engine.model_tokenizer import ModelTokenizer
from hpu_runner.engine.perplexity import Windows, checked_sizes
from hpu_runner.engine.pooling_intake import PoolingIntake
from hpu_runner.engine.ranks.replicas import Replicas
from hpu_runner.engine.results import (
    Classification,
    Delta,
    Embedding,
    Likelihood,
    Perplexity,
    Result,
    Score,
)
from hpu_runner.engine.scheduler import Scheduler
from hpu_runner.engine.scoring import Pair, scoring
from hpu_runner.engine.values import MakeTask, values_as_done
from hpu_runner.errors import ConfigError, RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_runner.engine.ranks.leader import Leader
    from hpu_runner.engine.ranks.solo import Solo
    from hpu_runner.model_runner.runner import ModelRunner

T = TypeVar("T")
Params = SamplingParams | Iterable[SamplingParams] | None


class Engine:
    """One model, with continuous batching. Use it from one thread at a time."""

    def __init__(self, config: RunnerConfig) -> None:
        if not isinstance(config, RunnerConfig):
            raise ConfigError(
                f"expected a RunnerConfig, got {type(config).__name__}; "
                "Engine.from_pretrained takes a model's name"
            )
        with catching_ctrl_c():
            ranks = _start_ranks(config)
        runner = ranks.runner
        try:
            schedulers = [
                _make_scheduler(runner, sized_by_user=config.num_blocks is not None)
                for _ in range(config.data_parallel_size)
            ]
            self._adapters = AdapterNames(ranks, config.lora_modules)
            self._intake = Intake(runner, schedulers[0].pool, self._adapters)
            self._pooling = PoolingIntake(runner, self._intake)
        except BaseException:
            ranks.close()
            raise
        self._loop = StepLoop(ranks, Replicas(schedulers))

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **settings: Any) -> Engine:
        """`model` is a Hugging Face name or a folder; `settings` are `RunnerConfig`'s keys."""
        return cls(RunnerConfig(**settings | {"model": model}))

    @property
    def config(self) -> RunnerConfig:
        """The settings, with the unset ones filled in."""
        return self._loop.runner.config

    @property
    def tokenizer(self) -> ModelTokenizer | None:
        """None if the checkpoint has no tokenizer."""
        template = self._intake.chat_template
        return ModelTokenizer(template) if template else None

    @property
    def device_seconds(self) -> float:
        """Time so far in the model and the sampler, or waiting for them. The rest is the host's."""
        return self._loop.runner.device_seconds

    def generate(self, prompts: Iterable[Prompt], params: Params = None) -> list[Result]:
        """A result for each prompt, in order. A refused one has `error`, and the others run.

        A prompt is text, token ids or chat messages. `params` is one for all, or one for each.
        """
        # To `stream`, None would mean "not yet".
        prompts = [[] if prompt is None else prompt for prompt in _several(prompts, "prompts")]
        with closing(self.stream(prompts, params, partial=False)) as deltas:
            results = {delta.index: delta.result for delta in deltas if delta.result}
        return [results[index] for index in range(len(prompts))]

    def stream(
        self, prompts: Iterable[Prompt | None], params: Params = None, *, partial: bool = True
    ) -> Generator[Delta, None, None]:
        """Deltas as they come; with `partial=False`, just one for each prompt, as it ends.

        `prompts` is read only as there is room. A live source may give None for "nothing yet",
        which does not count as a prompt. Closing or dropping the iterator ends its requests.
        """
        self._require("generate")
        prompts = _several(prompts, "prompts")
        _refuse_bare_prompt(prompts)
        return answer(
            self._loop, self._intake, prompts, _one_each(params, prompts), partial=partial
        )

    def embed(
        self,
        texts: Iterable[str],
        *,
        truncate: bool = False,
        normalize: bool = False,
        prompt_name: str | None = None,
    ) -> list[Embedding]:
        """A text over `max_model_len` is refused, unless `truncate` lets it be cut.

        `normalize` scales to unit length, also where the model's files do not. `prompt_name`
        picks one of the prompts in those files, such as "query".
        """
        self._require("embed")
        make = self._pooling.embed(truncate=truncate, normalize=normalize, prompt_name=prompt_name)
        return [Embedding(values, error) for values, error in self._values(make, texts)]

    def rerank(
        self,
        query: str,
        texts: Iterable[str],
        *,
        truncate: bool = False,
        instruction: str | None = None,
    ) -> list[Score]:
        """How well each text answers `query`. `instruction` replaces the model's default prompt."""
        self._require("rerank")
        make = self._pooling.rerank(query, truncate=truncate, instruction=instruction)
        pooled = self._values(make, texts)
        return [Score(values[0] if values else None, error) for values, error in pooled]

    def classify(self, texts: Iterable[str], *, truncate: bool = False) -> list[Classification]:
        """Each text's likeliest label, and the probability of every label."""
        self._require("classify")
        pooled = self._values(self._pooling.classify(truncate=truncate), texts)
        return [self._classification(values, error) for values, error in pooled]

    def score(self, pairs: Iterable[Pair], *, lora: str | None = None) -> list[Likelihood]:
        """How likely each continuation is after its context. Both are text, or both token ids.

        Pairs whose contexts start alike share that work through the prefix cache.
        """
        self._require("score")
        scored = self._values(partial(scoring, self._intake, lora=lora), pairs, "pairs")
        return [Likelihood(*sums) if sums else Likelihood(None, None, why) for sums, why in scored]

    def perplexity(
        self,
        text: str | Sequence[int],
        *,
        window: int | None = None,
        stride: int | None = None,
        progress: bool = False,
    ) -> Perplexity:
        """Scores each token but the first, once, in windows (default: `max_model_len`) that
        start `stride` tokens apart (default: half a window)."""
        self._require("perplexity")
        window, stride = checked_sizes(window, stride, self._intake.max_model_len)
        if isinstance(text, bytes) or not isinstance(text, Sequence | np.ndarray):
            raise RequestError(f"expected text or token ids, got {type(text).__name__}")
        intake = self._intake
        tokens = intake.tokenizer_for("text").encode_long(text) if isinstance(text, str) else text
        windows = Windows(tokens, window, stride, intake.start_tokens)
        prompts = map(windows.prompt, range(windows.count))
        params, sums = SamplingParams(max_tokens=1, prompt_logprobs=0), []
        with closing(self.stream(prompts, params, partial=False)) as deltas:
            hidden = None if progress else True  # None: shown on a terminal
            for delta in tqdm(deltas, total=windows.count, unit="window", delay=1, disable=hidden):
                assert delta.result is not None
                if delta.result.error or not delta.result.prompt_logprobs:
                    raise RequestError(str(delta.result.error))
                new = windows.num_scored(delta.index)
                sums.append(math.fsum(delta.result.prompt_logprobs[-new:]))
        scored = len(tokens) - 1
        return Perplexity(math.exp(-math.fsum(sums) / scored), scored)

    def load_lora(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Serve this PEFT adapter under `name`, in place of any other. Streams may be open."""
        with self._loop.between_steps() as tasks:
            self._adapters.load(name, folder)
            self._adapters.free_unused(tasks)

    def unload_lora(self, name: str) -> bool:
        """Returns whether it was loaded. Requests that were accepted with it run to their end."""
        with self._loop.between_steps() as tasks:
            was_loaded = self._adapters.unload(name)
            self._adapters.free_unused(tasks)
        return was_loaded

    def list_loras(self) -> list[str]:
        """The names that a request's `lora` can have."""
        return list(self._adapters.current)

    def stats(self) -> dict[str, Any]:
        """Counts since the end of warmup."""
        scheduler = self._loop.scheduler
        return self._loop.ranks.stats() | {
            "preemptions": scheduler.preemptions,
            "prefix_cache_hit_tokens": scheduler.prefix_cache_hit_tokens,
        }

    def close(self) -> None:
        self._intake.close()
        self._loop.close()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require(self, job: str) -> None:
        self._loop.runner.model_info.require(job, self.config.model)

    def _classification(self, values: list[float] | None, error: str | None) -> Classification:
        if values is None:
            return Classification(None, None, error)
        by_label = dict(zip(self._loop.runner.model_info.labels, values, strict=True))
        return Classification(max(by_label, key=by_label.__getitem__), by_label)

    def _values(
        self, make: MakeTask, inputs: Iterable[object], what: str = "texts"
    ) -> list[tuple[Any, str | None]]:
        with closing(values_as_done(self._loop, make, _several(inputs, what))) as news:
            done = {index: (outcome.values, outcome.error) for index, outcome in news}
        return [done[index] for index in range(len(done))]


def _start_ranks(config: RunnerConfig) -> Solo | Leader:
    if config.tensor_parallel_size * config.data_parallel_size > 1:
        from hpu_runner.engine.ranks.leader import Leader

        return Leader(config)
    from hpu_runner.engine.ranks.solo import Solo
    from hpu_runner.model_runner.runner import ModelRunner

    return Solo(ModelRunner.from_config(config, table_per_group=True))


def _make_scheduler(runner: ModelRunner, *, sized_by_user: bool) -> Scheduler:
    config = runner.config
    assert config.num_blocks is not None and config.block_size is not None
    sizes = config.num_blocks, config.block_size
    if config.backend == "cpu" and not sized_by_user:
        pool = BlockPool.in_host_memory(*sizes, runner.block_bytes, runner.cache_windows)
    else:
        pool = BlockPool(*sizes, windows=runner.cache_windows)
    return Scheduler(
        pool,
        max_num_seqs=config.max_num_seqs,
        token_budget=config.max_num_batched_tokens,
        prefix_caching=config.enable_prefix_caching,
        whole_prompts=runner.model_info.has_source,
        max_loras=config.max_loras,
    )


def _several(values: Iterable[T], what: str) -> Iterable[T | str]:
    if isinstance(values, str):
        return [values]
    # Iterating over these would run a message's keys, or single bytes.
    if isinstance(values, Mapping | bytes) or not isinstance(values, Iterable):
        raise RequestError(f"expected a list of {what}, got {type(values).__name__}")
    return values


def _refuse_bare_prompt(prompts: Iterable[object]) -> None:
    """One chat, or one list of token ids, would run as a bad prompt for each of its items."""
    if isinstance(prompts, Sequence | np.ndarray) and len(prompts):
        for kind, what in ((Mapping, "one chat's messages"), (Integral, "one prompt's token ids")):
            if all(isinstance(item, kind) for item in prompts):
                raise RequestError(f"expected a list of prompts, got {what}: put them in a list")


def _one_each(params: Params, prompts: Iterable[object]) -> Iterator[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return itertools.repeat(params or SamplingParams())
    if isinstance(params, Mapping | str) or not isinstance(params, Iterable):
        raise RequestError(f"expected SamplingParams, got {type(params).__name__}")
    if isinstance(params, Sized) and isinstance(prompts, Sized) and len(params) != len(prompts):
        raise RequestError(f"got {len(prompts)} prompts and {len(params)} SamplingParams")
    return iter(params)
