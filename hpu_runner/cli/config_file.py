"""Reads the YAML file of `--config`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.validation import unknown_key

MAX_CONFIG_BYTES = 2**16


def read_config_file(path: Path) -> dict[str, Any]:
    """The keys that the file sets. `RunnerConfig` checks their values."""
    with path.open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, the limit for a config file")
    try:
        _check_keys(path, yaml.compose(data, yaml.SafeLoader))
        values = yaml.safe_load(data) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply; it should hold `key: value`") from None
    except ConfigError:
        raise
    except ValueError as error:  # a date or a number that Python cannot represent
        raise ConfigError(f"{path}: not valid YAML: {error}") from None
    return {key: value for key, value in values.items() if value is not None}


def _check_keys(path: Path, root: yaml.Node | None) -> None:
    """Looks at the syntax tree, because a loaded mapping has lost its duplicates and lines."""
    if root is None or root.tag.endswith(":null"):
        return
    if not isinstance(root, yaml.MappingNode) or not root.tag.endswith(":map"):
        raise ConfigError(f"{path} should hold lines of `key: value`")
    seen = set()
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{where}: a key should be a name")
        if key.value not in RunnerConfig.model_fields:
            raise ConfigError(f"{where}: {unknown_key(key.value, RunnerConfig.model_fields)}")
        if key.value in seen:
            raise ConfigError(f"{where}: {key.value} is set twice")
        if not isinstance(value, yaml.ScalarNode):
            raise ConfigError(f"{where}: {key.value} takes a single value")
        seen.add(key.value)
