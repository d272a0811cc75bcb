"""The fields of an HTTP body that FastDeploy's server lacks. Those not named here pass unread."""

from __future__ import annotations

from typing import Any

from hpu_runner import RequestError, SamplingParams
from hpu_runner.integrations.fastdeploy.requests import OWN_OPTIONS, own_options, refuse_unsupported

# Without these an answer would be wrong and look right. Each has the values that ask for nothing.
_REFUSED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tool_choice", "function_call"), ("auto", "none")),
    **dict.fromkeys(("use_beam_search", "continue_final_message", "add_special_tokens"), (False,)),
    **dict.fromkeys(("functions", "structured_outputs", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("lora", "lora_path", "lora_request"), ()),
    "add_generation_prompt": (True,),
    "num_beams": (1,),
    "modalities": (["text"],),
}


def adopt_or_refuse(body: dict[str, Any], parsed: Any) -> None:
    """Say in `parsed`, FastDeploy's model of the body, what the fields that it lacks ask for."""
    fields = vars(parsed)
    lacking = {
        name: value
        for name, value in body.items()
        if name not in fields and value not in (None, [], {})
    }
    for name, value in lacking.items():
        if name in _REFUSED and value not in _REFUSED[name]:
            raise RequestError(f"FastDeploy would ignore {name!r}, which changes the answer")
        if name in OWN_OPTIONS:
            arguments = parsed.logits_processors_args or {}
            if name in arguments:
                raise RequestError(f"give {name} or logits_processors_args.{name}, not both")
            parsed.logits_processors_args = arguments | {name: value}
    if lacking.get("do_sample") is False:
        parsed.temperature = 0
    if lacking.get("tool_choice") == "none" and fields.get("tools"):
        parsed.tools = None
    if fields.get("logprobs") is True:  # or FastDeploy would return none
        parsed.top_logprobs = parsed.top_logprobs or 0

    tagged = parsed.response_format and parsed.response_format.type == "structural_tag"
    refuse_unsupported(fields | {"structural_tag": True} if tagged else fields)
    unbounded = {name: fields.get(name) for name in ("min_p", "repetition_penalty")}
    SamplingParams(**unbounded, **own_options(fields))  # raises if one is out of range
