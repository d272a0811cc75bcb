"""Finds and wraps parts of FastDeploy, whose source checkouts carry no version number.

So each patch checks what it relies on itself, and a version that differs elsewhere is served.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from hpu_runner.errors import ConfigError


def unsupported(why: str) -> ConfigError:
    return ConfigError(
        f"this version of FastDeploy is not supported: {why}. hpu-runner works with commit 8c3513a "
        "of fmiao2372/FastDeploy; unset HPU_RUNNER_BACKEND to use FastDeploy's own runner"
    )


def find(module: str, name: str | None = None) -> Any:
    """A module of FastDeploy's, or something in it, without which there is no going on."""
    try:
        found = importlib.import_module(f"fastdeploy.{module}")
        return attrgetter(name)(found) if name else found
    except (ImportError, AttributeError) as error:
        raise unsupported(f"it has no {module}{f'.{name}' if name else ''} ({error})") from error


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in place of a method, which it gets as its first argument.

    The arguments that it names must be the method's first ones, and it must take all the others.
    """

    def replace(function: Callable[..., Any]) -> None:
        if (stock := getattr(owner, name, None)) is None:
            raise unsupported(f"it has no method {name}")
        _, *ours = inspect.signature(function).parameters.values()
        named = [each.name for each in ours if each.kind == each.POSITIONAL_OR_KEYWORD]
        theirs = list(inspect.signature(stock).parameters)
        if named != (theirs if len(named) == len(ours) else theirs[: len(named)]):
            raise unsupported(f"its {name} takes ({', '.join(theirs)}), not ({', '.join(named)})")

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return function(stock, *args, **kwargs)

        setattr(owner, name, patched)

    return replace
