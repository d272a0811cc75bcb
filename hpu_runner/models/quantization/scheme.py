"""The base of the quantization schemes. Each says which tensors hold a matrix, and how."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple

from pydantic import AliasChoices, Field, model_validator

from hpu_runner.models.files.tensor_files import DTYPES, Stored
from hpu_runner.models.model_config import Fields
from hpu_runner.ops.formats import Format

FLOATS = tuple(DTYPES)
WHOLE = 2**31  # the size of a tile that takes all of an axis
TABLES = ("embed_tokens", "wte", "shared", "word_embeddings")
# These, routers and heads are what quantizers leave alone without a word in config.json.
_LEFT_ALONE = (*TABLES, "gate", "router", "lm_head", "score", "classifier")


class Matrix(NamedTuple):
    """A stored matrix, and the part of it that this rank wants."""

    name: str  # as it would be stored in floats
    role: str  # the module that is asked for, such as k_proj, which may be fused with others
    shape: tuple[int, int]  # outputs and inputs
    rows: range
    columns: range
    transposed: bool = False  # its floats would be stored as [in, out]
    expert: tuple[int, int] | None = None  # its index in a stack, and the length of that

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def parent(self) -> str:
        return self.module.rpartition(".")[0]


class Part(NamedTuple):
    """A tensor with a value for each weight, or for each tile, as [out, in]."""

    name: str
    dtypes: tuple[str, ...] = FLOATS
    transposed: bool = False
    bits: int | None = None  # of each value, where a word packs several, the lowest first
    packed_axis: int = 1  # of [out, in]
    order: tuple[int, ...] | None = None  # each value's place in a word of several outputs
    words_in_block: int | None = None  # the last axis is stored as two, the inner one this long
    word_offset: int = 0  # is added to each word, with its carries
    offset: int = 0  # is added to each value, modulo 256


class Packing(NamedTuple):
    """The tensors of one matrix."""

    format: Format
    codes: Part
    scales: Part  # floats, or as U8, powers of two
    tile: tuple[int, int]  # the outputs and inputs that share a scale
    zero_points: Part | None = None
    group_index: str | None = None  # a tensor with each input's group
    reordered: bool = False  # config.json says that groups are not runs of inputs


class Maximum(NamedTuple):
    """Where a calibrated magnitude may be: it is `unit` times the first of `names` that exists."""

    names: tuple[str, ...] = ()
    unit: float = 1.0


class Scheme(Fields):
    """A `quantization_config`. The tensors say which matrices are quantized."""

    # The tensors that may go unread.
    harmless_tensors: ClassVar[str] = "(?!)"

    left_out: tuple[str, ...] = Field(
        default=(),
        validation_alias=AliasChoices("modules_to_not_convert", "ignored_layers", "ignore"),
    )

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing | None:
        """How the matrix is stored if it is quantized, or None if it cannot be."""
        raise NotImplementedError

    def maxima(self, matrix: Matrix) -> tuple[Maximum, Maximum]:
        """The calibrated magnitudes of the matrix's inputs and outputs."""
        return Maximum(), Maximum()

    @property
    def has_static_inputs(self) -> bool:
        """Whether config.json says that the `maxima` are stored, for when no tensor says."""
        return True

    def renamed(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The tensors, under the names that an architecture's layout looks for."""
        return tensors

    def covers(self, matrix: Matrix) -> bool:
        """Whether config.json has the matrix quantized, for when no tensor says."""
        return not self.left_out_pattern.search(matrix.module)

    @cached_property
    def left_out_pattern(self) -> re.Pattern[str]:
        return names_pattern((*self.left_out, *_LEFT_ALONE))

    @model_validator(mode="after")
    def _check_left_out(self) -> Scheme:
        names_pattern(self.left_out)
        return self


def names_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """What finds modules by whole parts of their names, with `*` for anything, or by `re:REGEX`."""
    names = list(names)
    plain = [re.escape(name).replace(r"\*", ".*") for name in names if not name.startswith("re:")]
    patterns = [f"^(?:{name[3:]})" for name in names if name.startswith("re:")]
    patterns.append(rf"(?:^|\.)(?:{'|'.join(plain) or '(?!)'})(?:\.|$)")
    try:
        return re.compile("|".join(patterns))
    except (re.error, OverflowError) as error:
        reason = error.args[0].partition(" at position")[0]  # which counts in all of them, joined
        raise ValueError(f"a pattern for modules is no regular expression: {reason}") from None
