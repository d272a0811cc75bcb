"""Flags made from the fields of `RunnerConfig` and `SamplingParams`, so the three never differ."""

from __future__ import annotations

import functools
import json
import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from hpu_runner.cli.jsonl import without_duplicates
from hpu_runner.config import RunnerConfig
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.validation import Settings

Callback = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
system_option = click.option("--system", help="A system message, for each chat that has none.")


def config_options(command: Callback) -> Callback:
    """Adds `--config FILE` and a flag for each key. The command gets `settings`: the keys given."""

    @functools.wraps(command)
    def with_settings(*args: Any, config_file: Path | None, **values: Any) -> Any:
        settings = _take_given(RunnerConfig, values)
        if config_file is not None:
            from hpu_runner.cli.config_file import read_config_file

            settings = read_config_file(config_file) | settings
        return command(*args, settings=settings, **values)

    return click.option(
        "--config",
        "config_file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="A YAML file of the keys below. A flag beats the file.",
    )(_add_flags(RunnerConfig, with_settings))


def make_config(settings: dict[str, Any], lora: str | None = None) -> RunnerConfig:
    """A wrong `--lora` is refused here, or a job would file every request as failed."""
    if "model" not in settings:
        raise click.UsageError(
            "give --model (a Hugging Face name or a folder), or a --config file that has one"
        )
    config = RunnerConfig(**settings)
    if lora is not None and lora not in config.lora_modules:
        raise click.UsageError(f"--lora takes a name from --lora-modules, and {lora!r} is none")
    return config


def sampling_options(command: Callback) -> Callback:
    """Adds a flag for each field of `SamplingParams`. The command gets `sampling`: those given."""

    @functools.wraps(command)
    def with_sampling(*args: Any, **values: Any) -> Any:
        sampling = _take_given(SamplingParams, values)
        return command(*args, sampling=sampling, **values)

    return _add_flags(SamplingParams, with_sampling)


def _take_given(settings: type[Settings], values: dict[str, Any]) -> dict[str, Any]:
    taken = {name: values.pop(name) for name in settings.model_fields}
    return {name: value for name, value in taken.items() if value not in (None, ())}


def _add_flags(settings: type[Settings], command: Callback) -> Callback:
    for name, field in reversed(settings.model_fields.items()):
        command = _flag(name.replace("_", "-"), field)(command)
    return command


def _flag(name: str, field: FieldInfo) -> Callable[[Callback], Callback]:
    kind, text = _bare(field.annotation), field.description or ""
    if kind is bool:
        text += f" Default: {'on' if field.default else 'off'}."
        return click.option(f"--{name}/--no-{name}", default=None, help=text)
    if get_origin(kind) is tuple:
        item = _param_type(_bare(get_args(kind)[0]))
        return click.option(f"--{name}", type=item, multiple=True, help=f"{text} Repeatable.")
    if get_origin(kind) is dict and _bare(get_args(kind)[1]) is str:
        return click.option(
            f"--{name}",
            metavar="NAME=FOLDER",
            multiple=True,
            callback=_by_name,
            help=f"{text} Repeatable.",
        )
    if isinstance(field.default, int | float | str):
        text += f" Default: {field.default}."
    return click.option(f"--{name}", type=_param_type(kind), help=text)


def _bare(annotation: Any) -> Any:
    """The type inside `Annotated[...]` and `... | None`."""
    while get_origin(annotation) in (Annotated, Union, types.UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _param_type(kind: Any) -> Any:
    if get_origin(kind) is Literal:
        return click.Choice(get_args(kind))
    return kind if kind in (int, float, str) else _json


def _by_name(
    _: click.Context, __: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    named: dict[str, str] = {}
    for pair in pairs:
        name, _equals, folder = pair.partition("=")
        if not (name and folder):
            raise click.BadParameter(f"{pair!r} should be NAME=FOLDER")
        if name in named:
            raise click.BadParameter(f"{name!r} is given twice")
        named[name] = folder
    return named or None


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_duplicates)
    except RecursionError:
        raise ValueError("nested too deeply") from None


_json.__name__ = "json"  # click names the flag's value after it
