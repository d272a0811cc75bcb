"""Every setting of the runner. Each field is a keyword, a YAML key and a command-line flag."""

from __future__ import annotations

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from hpu_runner.errors import ConfigError
from hpu_runner.validation import Int, Settings

PathText = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]


class RunnerConfig(Settings):
    """What to run and within which limits. `ModelRunner.config` has the unset values filled in."""

    _error = ConfigError

    model: PathText = Field(
        min_length=1, max_length=4096, description="A Hugging Face name or a local folder."
    )
    backend: Literal["auto", "cpu", "hpu", "sim", "reference"] = Field(
        default="auto", description="auto takes a Gaudi if there is one, else cpu."
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto",
        description="Width of the weights and the KV cache; auto is the checkpoint's.",
    )
    quantization: Literal["int8", "int4", "fp8"] | None = Field(
        default=None,
        description="Quantize the weights while loading: int8 or int4 on cpu, fp8 on hpu and sim.",
    )
    max_model_len: Int | None = Field(
        default=None,
        ge=2,
        le=2**24,
        description="Most tokens in a request, prompt included. Default: the model's, up to 8192.",
    )
    max_num_seqs: Int = Field(
        default=16, ge=1, le=2**14, description="Most requests running at once."
    )
    max_num_batched_tokens: Int = Field(
        default=512,
        ge=1,
        le=2**20,
        description="A step's token budget; longer prompts run in chunks.",
    )
    block_size: Int | None = Field(
        default=None,
        ge=1,
        le=2**14,
        description="Tokens in a KV block. Default: 128 on hpu and sim, else 16.",
    )
    num_blocks: Int | None = Field(
        default=None,
        ge=1,
        description="KV blocks that requests can use. Default: sized from memory.",
    )
    enable_prefix_caching: bool = Field(
        default=True, description="Reuse the KV blocks of prompts that start alike."
    )
    enable_overlap: bool = Field(
        default=False, description="Submit each step before reading the last one's tokens."
    )
    tensor_parallel_size: Int = Field(
        default=1, ge=1, le=1024, description="Ranks that share each request."
    )
    data_parallel_size: Int = Field(
        default=1, ge=1, le=1024, description="Groups of ranks with requests of their own."
    )
    enable_expert_parallel: bool = Field(
        default=False, description="Give each rank whole experts, not a slice of every one."
    )
    threads: Int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Threads of the cpu back end. Default: the cores that this process may use.",
    )
    device_id: Int = Field(
        default=0,
        ge=0,
        le=1024,
        description="The card to use. Further ranks take the ones after it.",
    )
    bucket_plan: PathText | None = Field(
        default=None, description="A saved bucket plan. Default: derived from the limits."
    )
    strict_shapes: bool = Field(
        default=False, description="Make a shape that warmup missed an error, not a warning."
    )
    generation_config: Literal["auto"] | None = Field(
        default=None,
        description="auto takes sampling defaults, or a reranker's sigmoid, from the checkpoint.",
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = Field(
        default="auto",
        description="Width of the KV cache: int8 on cpu, fp8 on hpu and sim; auto is dtype.",
    )
    calibration: PathText | None = Field(
        default=None, description="The scales for fp8, as hpu-runner calibrate saves them."
    )
    speculative_method: Literal["ngram", "draft_model"] | None = Field(
        default=None,
        description="Draft tokens from each request's own text, or with speculative_model.",
    )
    speculative_model: PathText | None = Field(
        default=None,
        min_length=1,
        max_length=4096,
        description="The draft model: a smaller one with the same tokenizer.",
    )
    num_speculative_tokens: Int | None = Field(
        default=None,
        ge=1,
        le=63,
        description="Most tokens drafted for a request in a step. Default: 15 by ngram, else 7.",
    )

    lora_modules: dict[Annotated[str, Field(min_length=1)], PathText] = Field(
        default_factory=dict,
        description="LoRA adapters, by name: PEFT folders or Hugging Face names.",
    )
    max_loras: Int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="Most adapters in one step. Default: those of lora_modules, up to 8.",
    )
    max_lora_rank: Int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Highest rank of an adapter. Default: that of lora_modules, and at least 16.",
    )
    revision: str | None = Field(
        default=None,
        pattern=r"^\w[\w./-]*$",
        max_length=255,
        description="A branch, tag or commit of a model on the hub. Default: main.",
    )
    chat_template: PathText | None = Field(
        default=None,
        min_length=1,
        description="A Jinja file, or its text, in place of the checkpoint's chat template.",
    )
    nnodes: Int = Field(
        default=1,
        ge=1,
        le=1024,
        description="Machines that the ranks are divided over, under vLLM or your own engine.",
    )

    def __hash__(self) -> int:
        """pydantic's own would fail on the one mapping."""
        return hash(tuple(value for key, value in self if key != "lora_modules"))

    @model_validator(mode="after")
    def _check_together(self) -> RunnerConfig:
        if self.data_parallel_size > 1 and not self.enable_expert_parallel:
            raise ValueError(
                "data_parallel_size needs enable_expert_parallel; "
                "for independent replicas, start several runners"
            )
        if (ranks := self.tensor_parallel_size * self.data_parallel_size) % self.nnodes:
            raise ValueError(f"nnodes is {self.nnodes}, and must divide the {ranks} ranks")
        if self.speculative_method == "draft_model" and not self.speculative_model:
            raise ValueError("speculative_method draft_model needs a speculative_model")
        if self.speculative_method == "ngram" and self.speculative_model:
            raise ValueError("speculative_method ngram takes no speculative_model")
        if self.num_speculative_tokens and not (self.speculative_method or self.speculative_model):
            raise ValueError("num_speculative_tokens needs a speculative_method")
        return self
