"""vLLM's LoRA requests, as the adapters that the runner has loaded."""

from __future__ import annotations

from pathlib import Path

from vllm.config import LoRAConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest

from hpu_runner import ConfigError, ModelRunner


class Adapters:
    """Keeps the `max_cpu_loras` that were used last, and any that are pinned or in use."""

    def __init__(self, runner: ModelRunner, config: LoRAConfig | None) -> None:
        self._runner, self._config = runner, config
        self.names: dict[int, str] = {}  # the runner's, by vLLM's id; the last was used last
        self._pinned: set[int] = set()
        self._in_use: dict[str, int] = {}  # by request id

    def add(self, lora: LoRARequest) -> None:
        if self._config is None:
            raise ConfigError("LoRA adapters need --enable-lora")
        key, path = lora.lora_int_id, Path(lora.lora_path)
        name = self.names.get(key, f"{lora.lora_name}#{key}")
        if key not in self.names or lora.load_inplace:
            if path.is_absolute() and not path.exists():
                raise LoRAAdapterNotFoundError(lora.lora_name, lora.lora_path)
            self._runner.load_lora(name, lora.lora_path)
        self.names.pop(key, None)
        for other in list(self.names):
            if len(self.names) >= self._config.max_cpu_loras and other not in self._pinned:
                self.remove(other)
        self.names[key] = name

    def remove(self, key: int) -> bool:
        if key not in self.names or key in self._in_use.values():
            return False
        self._pinned.discard(key)
        return self._runner.unload_lora(self.names.pop(key))

    def pin(self, key: int) -> bool:
        self._pinned |= {key} & self.names.keys()
        return key in self._pinned

    def join(self, request_id: str, lora: LoRARequest) -> str:
        """The runner's name for a request's adapter, which is loaded if need be."""
        self.add(lora)
        self._in_use[request_id] = lora.lora_int_id
        return self.names[lora.lora_int_id]

    def leave(self, request_id: str) -> None:
        self._in_use.pop(request_id, None)
