"""A model's files, checked from their headers. Needs no Paddle and reads no weights."""

from __future__ import annotations

import hashlib
import math
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes

from hpu_runner.errors import ConfigError, ModelError
from hpu_runner.models.architectures import BY_MODEL_TYPE
from hpu_runner.models.architectures.base import Architecture, DecoderOnly
from hpu_runner.models.files.digest import sampled_digest
from hpu_runner.models.files.hub import find_folder
from hpu_runner.models.files.json_file import read_with_nulls
from hpu_runner.models.files.tensor_files import read_headers
from hpu_runner.models.files.tokenizer_file import find_end_token
from hpu_runner.models.info import ModelInfo
from hpu_runner.models.lora_targets import find_targets
from hpu_runner.models.model_config import ModelConfig, SpecialTokens
from hpu_runner.models.other_kinds import naming_other_kinds
from hpu_runner.models.pooling_jobs import as_stored, with_decoder_jobs
from hpu_runner.models.quantization import parse_scheme, refuse_unnamed_scheme
from hpu_runner.models.quantization.scheme import Scheme
from hpu_runner.models.quantization.unpacking import weightless
from hpu_runner.models.weight_reader import WeightReader
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.lora import Target
from hpu_runner.ops.specs import Projection

# Names in config.json for a network that is implemented: older spellings, and other heads.
_OTHER_NAMES = {"LLaMAForCausalLM": "LlamaForCausalLM", "GPT2DoubleHeadsModel": "GPT2LMHeadModel"}
_TRAINING_HEADS = r"(v_head|multiple_choice_head)\.summary\.(weight|bias)"


class Checkpoint:
    """A model's folder, whose config and tensors agree with an architecture."""

    has_values = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._architecture, self._config = read_config(folder)
        self._scheme = scheme_of(self._config, folder)
        self._tensors = read_headers(folder)
        if self._scheme:
            self._tensors = self._scheme.renamed(self._tensors)
        else:
            refuse_unnamed_scheme(folder, self._tensors)
        if issubclass(self._architecture, DecoderOnly):
            self._config, self._tensors = as_stored(folder, self._config, self._tensors)
        whole = self._specs(Ranks())
        with naming_other_kinds(folder, whole.skips_other_inputs):
            whole.read_all()
            unused = "" if self._config.generates else r"|lm_head\.weight"
            whole.read.refuse_unread(f"{whole.harmless_tensors}|{_TRAINING_HEADS}{unused}")
        self.info = self._describe(whole)
        if self.info.job == "generate":
            self.info = _with_tokenizer_end(self.info, find_end_token(folder))

    @classmethod
    def open(cls, model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
        """A local folder, or a Hugging Face name, which is fetched unless it is in the cache."""
        return cls(find_folder(os.fspath(model), revision, check_config=read_config))

    def cache_layout(
        self, ranks: Ranks, max_model_len: int | None = None, *, table_per_group: bool = False
    ) -> CacheLayout:
        """Refuses `ranks` that the model cannot be split over."""
        shard, max_len = self._shard(ranks), max_model_len or self.info.max_positions
        whole = shard.cache_layout()
        return whole.with_windows(shard.windows(), max_len, table_per_group=table_per_group)

    def weight_count(self, ranks: Ranks) -> int:
        """The parameters on this rank."""
        read = self._shard(ranks).read
        codes = sum(n * math.prod(spec.shape) for spec, n in self.quantized(ranks))
        return read.counts.total() + read.widened_count + codes

    def head_count(self, ranks: Ranks) -> int:
        """Those of them that make logits."""
        return self._shard(ranks).read.head_count

    def quantized(self, ranks: Ranks) -> list[tuple[Projection, int]]:
        """This rank's kinds of quantized matrix, without their values, and how many it has."""
        return [(weightless(kind), n) for kind, n in self._shard(ranks).read.quantized.items()]

    def lora_targets(self, ranks: Ranks) -> list[Target]:
        """This rank's parts of the projections that adapters can update."""
        return find_targets(self._specs(ranks))

    def outline(self, ranks: Ranks) -> Architecture[Any]:
        """This rank's specs, without their values."""
        self._shard(ranks)
        return self._specs(ranks)

    @cached_property
    def fingerprint(self) -> str:
        """Tells decoders of one shape apart, by a few weights that quantizers leave alone."""
        whole = self.specs(Ranks(), 1)
        assert isinstance(whole, DecoderOnly)
        tokens = whole.embedding().tokens
        samples = (tokens[:: max(len(tokens) // 64, 1)], whole.final_norm().weight)
        bits = b"".join(each.astype(ml_dtypes.bfloat16).tobytes() for each in samples)
        return hashlib.sha256(bits).hexdigest()[:16]

    def digest(self) -> str:
        """Tells whether two folders hold the same model, from its config and a few small reads."""
        return sampled_digest(self.folder, self._tensors)

    def specs(self, ranks: Ranks, max_model_len: int) -> Architecture[Any]:
        """This rank's specs, whose weights are read as they are touched."""
        self._shard(ranks)
        return self._specs(ranks, max_model_len, headers_only=False)

    def _specs(
        self, ranks: Ranks, max_len: int = 1, *, headers_only: bool = True
    ) -> Architecture[Any]:
        layout = self._architecture.tensor_layout(self._config, self._tensors)
        read = WeightReader(
            self.folder,
            self._tensors,
            ranks.tensor,
            headers_only=headers_only,
            layout=layout,
            scheme=self._scheme,
        )
        return self._architecture(self._config, read, ranks, max_len)

    def _shard(self, ranks: Ranks) -> Architecture[Any]:
        """A rehearsal of loading on this rank."""
        name = self.info.architecture
        if ranks.tensor.size > 1 and not self._architecture.splits_over_ranks:
            raise ConfigError(f"{name} runs on one rank: tensor_parallel_size must be 1")
        tensor, world = ranks.tensor, ranks.world
        place = (tensor.rank, tensor.size, world.rank, world.size, ranks.expert_parallel)
        if place not in self._shards:
            shard = self._specs(ranks)
            shard.read_all()
            self._shards[place] = shard
        return self._shards[place]

    @cached_property
    def _shards(self) -> dict[tuple[int, ...], Architecture[Any]]:
        """Kept, since one rehearsal of a large mixture of experts takes a second."""
        return {}

    def _describe(self, whole: Architecture[Any]) -> ModelInfo:
        info = whole.describe(self.folder, self._general_info(whole.read))
        if isinstance(whole, DecoderOnly):
            return with_decoder_jobs(self.folder, info, self._config)
        return info

    def _general_info(self, read: WeightReader) -> ModelInfo:
        config = self._config
        generation = SpecialTokens.read_optional(self.folder / "generation_config.json")
        end_tokens = dict.fromkeys(config.eos_token_id + generation.eos_token_id)
        narrowest = {kind.format for kind in read.quantized} & {"int4", "fp4"}
        start = None
        if self._architecture.has_encoder_and_decoder:
            start = generation.decoder_start_token_id
            start = config.decoder_start_token_id if start is None else start
        return ModelInfo(
            architecture=(config.architectures or self._architecture.names)[0],
            job="generate",
            vocab_size=config.vocab_size,
            max_positions=0,
            stored_dtype=min(narrowest, default=read.counts.most_common(1)[0][0]),
            eos_token_ids=tuple(token for token in end_tokens if 0 <= token < config.vocab_size),
            decoder_start_token_id=start,
        )


def _with_tokenizer_end(info: ModelInfo, token: int | None) -> ModelInfo:
    """A model tuned for chat often names the end of a turn in its tokenizer's settings alone."""
    if token is None or token in info.eos_token_ids or token >= info.vocab_size:
        return info
    return replace(info, eos_token_ids=(*info.eos_token_ids, token))


def read_config(folder: Path) -> tuple[type[Architecture[Any]], ModelConfig]:
    path = folder / "config.json"
    values = read_with_nulls(path)
    known = BY_MODEL_TYPE.get(str(values.get("model_type")))
    with naming_other_kinds(folder, bool(known and known.skips_other_inputs)):
        return _parse_config(values, path)


def scheme_of(config: ModelConfig, folder: Path) -> Scheme | None:
    key = "quantization_config" if config.quantization_config else "compression_config"
    return parse_scheme(getattr(config, key), f"{folder / 'config.json'}: {key}")


def _parse_config(
    values: dict[str, Any], path: Path
) -> tuple[type[Architecture[Any]], ModelConfig]:
    if values.get("model_type") is None:
        raise ModelError(f"{path} has no model_type")
    model_type = str(values["model_type"])[:80]
    architecture = BY_MODEL_TYPE.get(model_type)
    if architecture is None:
        raise ModelError(
            f"{path}: model_type {model_type!r} is not implemented; "
            f"these are: {', '.join(BY_MODEL_TYPE)}"
        )
    config = architecture.config_type.parse(values, path)
    scheme_of(config, path.parent)  # refuses another before any weight is fetched
    for name in config.architectures:
        if not architecture.has_name(_OTHER_NAMES.get(name, name)):
            raise ModelError(
                f"{path}: architecture {name!r} is not implemented; "
                f"{model_type} models run as {' or '.join(architecture.names)}"
            )
    return architecture, config
