"""Settings that check themselves, and report pydantic's findings in one line."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from hpu_runner.errors import RunnerError

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_Self = TypeVar("_Self", bound="Settings")
# What other programs call a key, where the nearest spelling would point to another.
_ELSEWHERE = {
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("max_length", "num_predict", "n_predict"), "max_tokens"),
    **dict.fromkeys(("min_new_tokens", "min_length"), "min_tokens"),
    **dict.fromkeys(("stop_sequences", "stop_strings", "stop_words"), "stop"),
    **dict.fromkeys(("enable_thinking", "add_generation_prompt"), "chat_template_kwargs"),
    "do_sample": "temperature",
    "input_ids": "prompt_token_ids",
    "max_seq_len": "max_model_len",
}
_ALIKE = 0.8  # below this, keys share only a word such as "tokens"


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_refuse_bool)]
Float = Annotated[float, BeforeValidator(_refuse_bool)]


def unknown_key(key: object, known: Iterable[str]) -> str:
    """The message for a key that is not among `known`, with a hint if one is likely meant."""
    meant = _ELSEWHERE.get(str(key), str(key)[:100])
    nearest = difflib.get_close_matches(meant, list(known), n=1, cutoff=_ALIKE)
    if str(key) in _ELSEWHERE and nearest != [meant]:
        nearest = []
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return f"unknown key {reprlib.repr(key)}{hint}"


def _in_words(finding: ErrorDetails) -> str:
    """pydantic's message, to follow a key's name."""
    if finding["type"] == "value_error":
        return str(finding["ctx"]["error"])  # one of our validators wrote it
    if finding["type"] == "tuple_type":
        return "should be a list"  # users write lists; tuples only keep them frozen
    return finding["msg"].removeprefix("Input ")


def _explain(error: ValidationError, known: Iterable[str], *outer: str) -> str:
    """The first finding for each of a few fields, of a model whose fields are `known`."""
    by_field: dict[object, ErrorDetails] = {}
    for finding in error.errors():
        by_field.setdefault(finding["loc"][:1], finding)
    sentences = []
    for finding in list(by_field.values())[:3]:
        where = ".".join(str(part)[:60] for part in (*outer, *finding["loc"]))
        what = _in_words(finding)
        if finding["type"] == "extra_forbidden":
            sentences.append(unknown_key(where, known))
        elif finding["type"] == "missing":
            sentences.append(f"{where} is required")
        elif where:
            sentences.append(f"{where}: {what}, got {reprlib.repr(finding['input'])}")
        else:
            sentences.append(what)
    return "; ".join(sentences)


def _fail_fast(schema: object) -> None:
    """Check each list and mapping up to its first bad item: a million findings take a minute."""
    if isinstance(schema, dict):
        if schema.get("type") in ("tuple", "list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            _fail_fast(part)


class Settings(BaseModel):
    """Immutable keyword settings. `None` means a key's default, unless it is in `_nullable`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    _error: ClassVar[type[RunnerError]]
    _nullable: ClassVar[tuple[str, ...]] = ()  # the keys that `None` turns off

    if not TYPE_CHECKING:  # type checkers keep the signature that they derive from the fields

        def __init__(self, /, **values):
            known = type(self).model_fields
            given = {k: v for k, v in values.items() if v is not None or k not in known}
            given |= {k: values[k] for k in type(self)._nullable if k in values}
            try:
                super().__init__(**given)
            except ValidationError as error:
                raise self._error(_explain(error, known)) from None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        schema = handler(source)
        _fail_fast(schema)
        return schema

    def replace(self: _Self, **changes: Any) -> _Self:
        """A checked copy with other values."""
        return type(self)(
            **{**{key: getattr(self, key) for key in self.model_fields_set}, **changes}
        )


def read_field(settings: type[Settings], key: str, value: object) -> Any:
    """`value` as the field `key` would hold it, whatever the other fields are. None stays None."""
    known = settings.model_fields
    if key not in known:
        raise settings._error(unknown_key(key, known))
    if value is None:
        return None
    try:
        return TypeAdapter(known[key].rebuild_annotation()).validate_python(value)
    except ValidationError as error:
        raise settings._error(_explain(error, known, key)) from None
