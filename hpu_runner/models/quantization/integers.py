"""AWQ and GPTQ: integers packed into words, with a scale and a zero point for each group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, field_validator

from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.model_config import NotImplementedFlag
from hpu_runner.models.quantization.scheme import WHOLE, Matrix, Packing, Part, Scheme
from hpu_runner.validation import Int

WORDS = ("I32",)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_ANY_CASE = BeforeValidator(lambda value: str(value).lower())


def _group_size(size: int) -> int:
    if size != -1 and not 0 < size < WHOLE:
        raise ValueError("should be above 0, or -1 for one group")
    return WHOLE if size == -1 else size


GroupSize = Annotated[Int, AfterValidator(_group_size)]


class Awq(Scheme):
    """AutoAWQ's GEMM layout."""

    bits: Literal[4] = Field(default=4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(
        default=128, validation_alias=AliasChoices("group_size", "q_group_size")
    )
    zero_point: Literal[True] = True
    version: Annotated[Literal["gemm"], _ANY_CASE] = "gemm"
    format: Annotated[Literal["gemm"], _ANY_CASE] = "gemm"

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing:
        module = matrix.module
        codes = Part(f"{module}.qweight", WORDS, True, bits=4, packed_axis=0, order=_AWQ_ORDER)
        scales = Part(f"{module}.scales", transposed=True)
        zero_points = codes._replace(name=f"{module}.qzeros")
        return Packing("int4", codes, scales, (1, self.group_size), zero_points)


class Gptq(Scheme):
    """AutoGPTQ's layout, and GPTQModel's second version of it."""

    # AutoGPTQ gave every projection a bias of zeros, also in models that have none.
    harmless_tensors = r".*(_proj|\.w[123]|\.gate)\.bias"

    bits: Literal[4, 8]
    group_size: GroupSize = 128
    desc_act: bool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _ANY_CASE] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: NotImplementedFlag = False
    adapter: NotImplementedFlag = False
    dynamic: dict[str, Any] = Field(default_factory=dict)

    @field_validator("dynamic")
    @classmethod
    def _only_leaves_out(cls, rules: dict[str, Any]) -> dict[str, Any]:
        if not all(rule.startswith("-:") for rule in rules):
            raise ValueError("only rules that leave modules out ('-:') are implemented")
        return rules

    def packing(self, matrix: Matrix, tensors: Mapping[str, Stored]) -> Packing:
        module, index = matrix.module, f"{matrix.module}.g_idx"
        offset = 0 if self.bits == 4 else 128  # which makes bytes signed
        codes = Part(f"{module}.qweight", WORDS, True, self.bits, offset=offset)
        # The first version stores each zero point less one, and one of 0 borrows from the next.
        ones = 0x11111111 if self.bits == 4 else 0x01010101
        zero_points = codes._replace(
            name=f"{module}.qzeros",
            packed_axis=0,
            word_offset=ones if self.checkpoint_format == "gptq" else 0,
        )
        return Packing(
            "int4" if self.bits == 4 else "int8",
            codes,
            Part(f"{module}.scales", transposed=True),
            (1, self.group_size),
            zero_points,
            index if self.desc_act or index in tensors else None,
            self.desc_act,
        )
