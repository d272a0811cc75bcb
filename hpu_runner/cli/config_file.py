"""Reads the YAML file of `--config`.

Values are taken from the syntax tree, as text, and read as a flag's are. A loaded mapping would
have lost its lines and its repeated keys, and would have read `016` as 14 and `1:30` as 90.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.validation import read_field

MAX_CONFIG_BYTES = 2**16


def read_config_file(path: Path) -> dict[str, Any]:
    """The keys that the file sets, each checked on its own."""
    values: dict[str, Any] = {}
    for key, value in _entries(path):
        try:
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError("a key should be a name")
            if key.value in values:
                raise ConfigError(f"{key.value} is set twice")
            read = _by_name if key.value == "lora_modules" and not _is_null(value) else _text
            values[key.value] = read_field(RunnerConfig, key.value, read(value))
        except ConfigError as error:
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return {key: value for key, value in values.items() if value is not None}


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, the limit for a config file")
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply; it should hold `key: value`") from None
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} should hold lines of `key: value`")
    return list(root.value)


def _text(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode) or node.tag not in yaml.SafeLoader.yaml_constructors:
        raise ConfigError("each key takes a single, plain value")
    return None if _is_null(node) else str(node.value)


def _by_name(node: yaml.Node) -> dict[str | None, str | None]:
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError("lora_modules takes lines of `name: folder`")
    named = {_text(name): _text(folder) for name, folder in node.value}
    if len(named) < len(node.value):
        raise ConfigError("lora_modules has a name twice")
    return named


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
