"""Checks a request where FastDeploy tokenizes it, and keeps what FastDeploy would garble."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpu_runner import RequestError, SamplingParams
from hpu_runner.integrations.fastdeploy import requests
from hpu_runner.integrations.fastdeploy.guides import Grammars

_GUIDED = {
    "guided_json": "json_schema",
    "guided_json_object": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


class Admission:
    """Checks each request as FastDeploy's server tokenizes it."""

    def __init__(self, model_config: Any, generation_config: Any) -> None:
        self._vocab_size = model_config.vocab_size
        self._grammars = Grammars(Path(model_config.model), self._vocab_size)
        self._temperature = getattr(generation_config, "temperature", None)

    def admit(self, request: Any, tokenize: Callable[[], Any]) -> Any:
        """Returns what `tokenize` does, or raises `RequestError`."""
        requests.refuse_unsupported(request)
        if isinstance(request, dict):
            change = request.__setitem__
        else:  # offline, the caller's own object, which may serve for other prompts
            request.sampling_params, change = copy.copy(request.sampling_params), request.set

        given = request.get("temperature")
        temperature = self._temperature if given is None else given
        if temperature is not None and temperature < requests.NEARLY_ZERO:
            change("top_k", 1)  # FastDeploy makes the temperature 1
        if isinstance(stop := request.get("stop"), str):
            change("stop", [stop])  # or each of its characters would be a stop
        if guided := [name for name in _GUIDED if request.get(name) not in (None, False)]:
            grammar = {requests.GRAMMAR: self._translate(request, guided)}
            change("logits_processors_args", requests.processor_arguments(request) | grammar)
            for name in guided:
                change(name, None)  # or FastDeploy would ask for a back end of its own

        tokenized = tokenize()
        requests.sampling_params(tokenized, self._vocab_size)
        return tokenized

    def _translate(self, request: Any, guided: list[str]) -> str:
        name, *others = guided
        if others:
            raise RequestError(f"{' and '.join(guided)} cannot be combined: give one of them")
        value = {"type": "object"} if name == "guided_json_object" else request.get(name)
        if name == "guided_json" and isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"guided_json is not JSON: {error}") from None
        return self._grammars.translate(SamplingParams(**{_GUIDED[name]: value}), _GUIDED[name])
