"""Settings that check themselves, and word pydantic's findings as one sentence."""

from __future__ import annotations

import difflib
import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from hpu_runner.errors import RunnerError

_Self = TypeVar("_Self", bound="Settings")


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_refuse_bool)]
Float = Annotated[float, BeforeValidator(_refuse_bool)]


def unknown_key(key: object, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(key), list(known), n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return f"unknown key {reprlib.repr(key)}{hint}"


def explain(error: ValidationError, known: Iterable[str]) -> str:
    """The first few findings of `error`, for a model whose fields are `known`."""
    sentences = []
    for finding in error.errors()[:3]:
        where = ".".join(str(part) for part in finding["loc"])
        what = finding["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if finding["type"] == "extra_forbidden":
            sentences.append(unknown_key(where, known))
        elif finding["type"] == "missing":
            sentences.append(f"{where} is required")
        elif where:
            sentences.append(f"{where}: {what}, got {reprlib.repr(finding['input'])}")
        else:
            sentences.append(what)
    return "; ".join(sentences)


class Settings(BaseModel):
    """Immutable keyword settings. `None` for any key means its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    _error: ClassVar[type[RunnerError]]

    if not TYPE_CHECKING:  # type checkers keep the signature that they derive from the fields

        def __init__(self, /, **values):
            known = type(self).model_fields
            given = {k: v for k, v in values.items() if v is not None or k not in known}
            try:
                super().__init__(**given)
            except ValidationError as error:
                raise self._error(explain(error, known)) from None

    def replace(self: _Self, **changes: Any) -> _Self:
        """A checked copy with other values."""
        return type(self)(
            **{**{key: getattr(self, key) for key in self.model_fields_set}, **changes}
        )
