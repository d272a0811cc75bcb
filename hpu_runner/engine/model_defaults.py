"""What a checkpoint says about how to use it: its sampling options, or a reranker's activation.

With `generation_config="auto"` they apply. Whatever does not apply is named at load.
"""

from __future__ import annotations

import logging
import reprlib
from pathlib import Path
from typing import Any

from hpu_runner.errors import ModelError, RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.files.json_file import read_object
from hpu_runner.models.files.sentence_files import read_activation

# transformers' keys, each with the value that changes nothing. The first are those of vLLM.
_IMPLEMENTED = {
    "do_sample": False,
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "max_new_tokens": None,
}
_NOT_IMPLEMENTED = {
    **dict.fromkeys(("num_beams", "length_penalty", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "num_return_sequences"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "stop_strings"), None),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "top_h"), None),
}
_HOW = "not applied unless generation_config is auto"

_log = logging.getLogger("hpu_runner")


class SamplingDefaults:
    """The options that a request takes from the checkpoint, unless it sets them itself."""

    def __init__(self, folder: Path, *, apply: bool) -> None:
        path = folder / "generation_config.json"
        path = path if path.exists() else folder / "config.json"  # where older models have them
        values = read_object(path)
        self._options = _sampling_options(values, path) if apply else {}
        if not apply and (unused := _listed(values, _IMPLEMENTED)):
            _log.warning("%s has %s: %s", path.name, unused, _HOW)
        if unused := _listed(values, _NOT_IMPLEMENTED):
            _log.warning("%s has %s: never applied", path.name, unused)

    def fill(self, params: SamplingParams) -> SamplingParams:
        unset = self._options.keys() - params.model_fields_set
        if params.num_beams > 1:
            unset &= {"max_tokens"}  # a search samples nothing
        return params.replace(**{key: self._options[key] for key in unset}) if unset else params


def wants_sigmoid(folder: Path, *, apply: bool) -> bool:
    """Whether a reranker's logits become probabilities, as sentence-transformers has by default."""
    named = read_activation(folder)
    if named == "Identity":
        return False
    if not apply and named:
        _log.warning("this reranker names the activation %s: %s", reprlib.repr(named), _HOW)
    if apply and named not in (None, "Sigmoid"):
        raise ModelError(f"{folder}: the activation {named!r} is not implemented; Sigmoid is")
    return apply


def _sampling_options(values: dict[str, Any], path: Path) -> dict[str, Any]:
    options = {key: values[key] for key in _IMPLEMENTED if key in values}
    if "max_new_tokens" in options:
        options["max_tokens"] = options.pop("max_new_tokens")
    if "do_sample" in options:
        options["temperature"] = options.get("temperature", 1) if options.pop("do_sample") else 0
    try:
        SamplingParams(**options)
    except RequestError as error:
        raise ModelError(f"{path}: {error}") from None
    return options


def _listed(values: dict[str, Any], neutral: dict[str, Any]) -> str:
    changed = (key for key in neutral if values.get(key, []) not in (neutral[key], []))
    return ", ".join(f"{key} {reprlib.repr(values[key])}" for key in changed)
