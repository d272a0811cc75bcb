"""The adapters that a runner has loaded, and which of them sit in its back end's seats."""

from __future__ import annotations

import itertools
import os
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError, RequestError
from hpu_runner.models.files.hub import find_adapter_folder
from hpu_runner.models.peft import PeftConfig, read_adapter
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.lora import Adapter, LoraLimits, Target

BLANK = "\0"  # the name of warmup's adapter, which updates nothing
_MOST_DEFAULT_SEATS = 8
_DEFAULT_RANK = 16
_VERSIONS = itertools.count()


def with_lora_limits(config: RunnerConfig) -> RunnerConfig:
    """`config` with `max_loras` and `max_lora_rank` both set, if it has any key of LoRA's."""
    if not (config.lora_modules or config.max_loras or config.max_lora_rank):
        return config
    folders = map(find_adapter_folder, config.lora_modules.values())
    ranks = (PeftConfig.read(folder).highest_rank for folder in folders)
    seats = min(len(config.lora_modules), config.max_num_seqs, _MOST_DEFAULT_SEATS)
    return config.replace(
        max_loras=config.max_loras or seats or 1,
        max_lora_rank=config.max_lora_rank or max([_DEFAULT_RANK, *ranks]),
    )


def check_name(name: object) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ConfigError(f"an adapter's name should be printable text, not {reprlib.repr(name)}")


def not_loaded(name: object, loaded: Collection[str]) -> RequestError:
    others = f"these are: {reprlib.repr(sorted(loaded))}" if loaded else "give lora_modules"
    return RequestError(f"no adapter named {reprlib.repr(name)} is loaded; {others}")


@dataclass(eq=False)
class Loaded:
    """An adapter in host memory. Running requests hold on to theirs, even if it is unloaded."""

    weights: Adapter
    version: int  # unique to these weights


class Adapters:
    """Loads adapters by name. A step's take seats on the device, evicting the least recent."""

    def __init__(self, backend: Backend, targets: Sequence[Target]) -> None:
        self.limits = backend.options.lora or LoraLimits(0, 0)
        self.by_name: dict[str, Loaded] = {}
        self._backend, self._targets = backend, targets
        self._blank = Loaded({}, next(_VERSIONS))
        self._seat_of: dict[int, int] = {}  # by version, the longest unused first

    def load(self, name: str, folder: str | os.PathLike[str]) -> None:
        check_name(name)
        if not isinstance(folder, str | os.PathLike):
            raise ConfigError(f"expected an adapter's folder, got {type(folder).__name__}")
        if not self.limits.seats:
            raise ConfigError("there is no room for adapters: start with max_loras or lora_modules")
        found = find_adapter_folder(os.fspath(folder))
        new = Loaded(read_adapter(found, self._targets, self.limits.rank), next(_VERSIONS))
        held = self.by_name.setdefault(name, new)
        held.weights, held.version = new.weights, new.version

    def find(self, name: str) -> Loaded:
        if name == BLANK and self.limits.seats:
            return self._blank
        if name not in self.by_name:
            raise not_loaded(name, self.by_name)
        return self.by_name[name]

    def seat(self, adapters: Collection[Loaded]) -> dict[Loaded, int]:
        """The seat of each of one step's adapters."""
        seat_of = self._seat_of
        for adapter in sorted(adapters, key=lambda adapter: adapter.version not in seat_of):
            seat = seat_of.pop(adapter.version, None)
            if seat is None:
                full = len(seat_of) == self.limits.seats
                seat = seat_of.pop(next(iter(seat_of))) if full else len(seat_of)
                self._backend.seat_adapter(seat, adapter.weights)
            seat_of[adapter.version] = seat
        return {adapter: seat_of[adapter.version] for adapter in adapters}
