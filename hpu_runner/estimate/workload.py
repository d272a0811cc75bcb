"""The requests that an estimate is for, and the limits that they need."""

from __future__ import annotations

from dataclasses import dataclass

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.model_runner.sizing import resolve_config
from hpu_runner.models.info import ModelInfo

_DEFAULT_TOKENS = 128  # of a prompt, and of an answer
_MOST_RAISED_SEQS = 256


@dataclass(frozen=True)
class Workload:
    """`batch` requests that arrive together. Each has a context of its own."""

    batch: int
    prompt_len: int
    new_tokens: int
    cached_len: int
    start_tokens: int = 0  # an encoder-decoder model's prompt ends with the decoder's first

    @property
    def first_answer_position(self) -> int:
        return self.cached_len + self.prompt_len + self.start_tokens

    @property
    def length(self) -> int:
        return self.first_answer_position + self.new_tokens


def make_workload(
    config: RunnerConfig,
    info: ModelInfo,
    *,
    batch: int = 1,
    prompt_len: int | None = None,
    new_tokens: int | None = None,
    cached_len: int = 0,
) -> Workload:
    """Sizes that are not given shrink to the limits. Those that are given must fit them."""
    if cached_len and info.has_source:
        raise ConfigError(f"--cached-len: {info.architecture} reads each prompt whole")
    if new_tokens and info.job != "generate":
        raise ConfigError(f"--new-tokens: {info.architecture} generates nothing")
    start = int(info.decoder_start_token_id is not None)
    longest = min(config.max_model_len or info.max_positions, info.position_limit)
    spare = longest - cached_len - start
    if prompt_len is None:
        most = spare - new_tokens if new_tokens else spare // 2
        prompt_len = max(min(_DEFAULT_TOKENS, most), 1)
    if new_tokens is None:
        new_tokens = max(min(_DEFAULT_TOKENS, spare - prompt_len), 0) * (info.job == "generate")
    workload = Workload(batch, prompt_len, new_tokens, cached_len, start)
    if (needed := tokens_needed(workload, info)) > longest:
        limit = "max_model_len is" if longest < info.position_limit else "the model's limit is"
        raise ConfigError(f"each request comes to {needed:,} tokens, and {limit} {longest:,}")
    return workload


def tokens_needed(workload: Workload, info: ModelInfo) -> int:
    """The least `max_model_len`. A prompt always gets its first token."""
    return max(workload.length, workload.first_answer_position + (info.job == "generate"))


def config_for(workload: Workload, config: RunnerConfig, info: ModelInfo) -> RunnerConfig:
    """Resolved for a card, with the limits that are unset raised for the workload."""
    given, resolved = config.model_fields_set, resolve_config(config, info)
    seqs = min(-(-workload.batch // config.data_parallel_size), _MOST_RAISED_SEQS)
    whole_prompt = workload.first_answer_position if info.has_source else 1
    wanted = {
        "max_model_len": tokens_needed(workload, info),
        "max_num_seqs": seqs,
        "max_num_batched_tokens": whole_prompt,
    }
    if not config.bucket_plan:  # which is for the limits as they are
        unset = (key for key in wanted if key not in given or getattr(config, key) is None)
        resolved = resolved.replace(**{k: max(getattr(resolved, k), wanted[k]) for k in unset})
    for key in ("max_model_len", "max_num_batched_tokens"):
        if wanted[key] > (limit := getattr(resolved, key)):
            raise ConfigError(f"each request needs {key} {wanted[key]:,}, and it is {limit:,}")
    return resolved
