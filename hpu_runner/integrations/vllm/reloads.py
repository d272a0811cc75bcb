"""Keeps what an adapter's old weights computed from the requests for its new ones.

vLLM's prefix cache goes by an adapter's name, or its name and path, and new weights can have both.
So the requests for any but a name's first weights get a `cache_salt` that tells them apart.
"""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine


def salt_reloaded_adapters() -> None:
    """Patches the process that takes requests, which sees every load before the engine does."""
    replacements: Counter[int] = Counter()  # of an adapter's weights, by its id
    first_weights: dict[str, str] = {}  # by name
    process_inputs = InputProcessor.process_inputs
    add_offline, add_served = LLMEngine.add_lora, AsyncLLM.add_lora

    def note_load(lora: LoRARequest) -> None:
        replacements[lora.lora_int_id] += lora.load_inplace

    @functools.wraps(add_offline)
    def add_and_note(self: LLMEngine, lora_request: LoRARequest) -> Any:
        added = add_offline(self, lora_request)
        note_load(lora_request)
        return added

    @functools.wraps(add_served)
    async def await_and_note(self: AsyncLLM, lora_request: LoRARequest) -> Any:
        added = await add_served(self, lora_request)
        note_load(lora_request)
        lora_request.load_inplace = False  # or a server may load it anew for every request
        return added

    @functools.wraps(process_inputs)
    def process_and_salt(*args: Any, **kwargs: Any) -> EngineCoreRequest:
        request = process_inputs(*args, **kwargs)
        if lora := request.lora_request:
            note_load(lora)
            weights = f"{lora.lora_int_id}.{replacements[lora.lora_int_id]}"
            if first_weights.setdefault(lora.lora_name, weights) != weights:
                request.cache_salt = f"adapter {weights}:{request.cache_salt or ''}"
        return request

    InputProcessor.process_inputs = process_and_salt
    LLMEngine.add_lora, AsyncLLM.add_lora = add_and_note, await_and_note
