"""The public interface as plain data, and the ways in which a later one can break it.

`python -m tests.support.interface` prints today's, to be kept in `tests/released/` at a release.
"""

import dataclasses
import inspect
import json
import typing

import click
import pydantic

import hpu_runner
from hpu_runner.cli.main import main

# Only the members that the docs name are public, and `test_what_a_runner_shows` has those.
NEVER_CONSTRUCTED = ("ForwardMeta",)


def describe():
    """By subject, a text that has to stay as it is, or a list that may only gain items."""
    facts = {}
    for module in (hpu_runner, hpu_runner.ops, hpu_runner.profiling):
        facts[f"{module.__name__} exports"] = sorted(module.__all__)
        for name in set(module.__all__) - set(NEVER_CONSTRUCTED):
            value = getattr(module, name)
            facts |= _class(name, value) if inspect.isclass(value) else _call(name, value)
    return dict(sorted((facts | _command("hpu-runner", main)).items()))


def breaks(released, today):
    """A line for each subject of `released` that `today` does not keep."""
    return [
        f"{subject}: was {was}, is {today.get(subject, 'gone')}"
        for subject, was in released.items()
        if subject not in today or not _keeps(was, today[subject])
    ]


def _keeps(was, now):
    if isinstance(was, list):
        return [item for item in now if item in was] == was
    return was == now


def _class(name, cls):
    if issubclass(cls, Exception):
        return {f"{name} is a": sorted(base.__name__ for base in cls.__mro__[1:-2])}
    if issubclass(cls, pydantic.BaseModel):
        return _settings(name, cls)
    facts = {} if cls is hpu_runner.PendingStep else _call(name, cls)  # a runner makes those
    if dataclasses.is_dataclass(cls):
        facts[f"{name} fields"] = [field.name for field in dataclasses.fields(cls)]
    for member, value in inspect.getmembers(cls):
        if member.startswith("_") and member not in ("__enter__", "__exit__"):
            continue
        if isinstance(value, property):
            facts[f"{name}.{member}"] = "property"
        elif inspect.isroutine(value):
            facts[f"{name}.{member}"] = "class method" if inspect.ismethod(value) else "method"
            facts |= {} if member.startswith("_") else _call(f"{name}.{member}", value)
    return facts


def _call(name, function):
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    positions, keywords, required = [], [], []
    for key, each in inspect.signature(function).parameters.items():
        if key == "self":
            continue
        if each.kind is each.VAR_POSITIONAL:
            positions.append(f"{len(positions)} on: *")
        elif each.kind is each.VAR_KEYWORD:
            keywords.append("**")
        else:
            if each.kind is not each.KEYWORD_ONLY:
                positions.append(f"{len(positions)}: {key}")
            if each.default is each.empty:
                required.append(key)
            if each.kind is not each.POSITIONAL_ONLY:
                default = made.get(key, each.default)
                keywords.append(key if default is each.empty else f"{key}={_shown(default)}")
    return _arguments(name, positions, keywords, required)


def _arguments(name, positions, keywords, required):
    facts = {f"{name} by position": positions, f"{name} by name": keywords}
    return {subject: items for subject, items in facts.items() if items} | {
        f"{name} requires": " ".join(required)
    }


def _shown(default):
    if isinstance(default, pydantic.BaseModel):  # whose own keys may grow
        return f"{type(default).__name__}({default.model_dump(exclude_unset=True) or ''})"
    return repr(default)


def _settings(name, cls):
    fields = cls.model_fields
    required = [key for key, field in fields.items() if field.is_required()]
    keywords = [
        key if key in required else f"{key}={field.get_default(call_default_factory=True)!r}"
        for key, field in fields.items()
    ]
    facts = _arguments(name, [], keywords, required) | _call(f"{name}.replace", cls.replace)
    for key, field in fields.items():
        if choices := sorted(_choices(field.annotation)):
            facts[f"{name}.{key} takes"] = choices
    return facts


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for part in typing.get_args(annotation) for choice in _choices(part)]


def _command(name, command):
    context = click.Context(command)
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    positions = [f"{i}: {each.name} x{each.nargs}" for i, each in enumerate(arguments)]
    flags = [
        _flag(spelling, each)
        for each in command.params
        if isinstance(each, click.Option)
        for spelling in each.opts + each.secondary_opts
    ]
    required = [each.opts[0] for each in command.params if each.required]
    facts = _arguments(name, positions, sorted(flags), required)
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        facts |= _command(f"{name} {child}", command.get_command(context, child))
    return facts


def _flag(spelling, option):
    default = option.to_info_dict()["default"]
    words = [spelling, "" if option.is_flag else "VALUE", "..." if option.multiple else ""]
    return " ".join(filter(None, words)) + (f" = {default}" if default else "")


if __name__ == "__main__":
    lines = (f"{json.dumps(subject)}: {json.dumps(fact)}" for subject, fact in describe().items())
    print("{", ",\n".join(lines), "}", sep="\n")
