"""A checkpoint's chat templates: from messages, tools and switches to the text of a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hpu_runner.engine.messages import Message, for_template
from hpu_runner.errors import ConfigError, ModelError, RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.files.tokenizer_config import read_chat_templates
from hpu_runner.text.limited_process import LimitedProcess
from hpu_runner.text.tokenizer import Tokenizer

CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")

# In transformers and vLLM these are arguments of the call, and never reach a template.
_NOT_VARIABLES = {
    *("messages", "tools", "continue_final_message", "chat_template", "tokenize", "padding"),
    *("truncation", "max_length", "tokenizer_kwargs", "sanitize_control_tokens"),
}
# Follows the words to be continued. Whether its space survives shows if the template trims them.
_CUT = "THE_ANSWER_GOES_ON_FROM_HERE "


class ChatTemplate:
    """Renders chats. Its faults are `RequestError`s, because other prompts can still run."""

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, max_characters: int, own: str | None = None
    ) -> None:
        """`own` is the source of a template to use in place of the checkpoint's."""
        self._tokens, self._max_characters = tokenizer.named_tokens, max_characters
        self.tokenizer = tokenizer
        self._process = LimitedProcess(f"{__package__}.template_worker")
        self._sources: dict[str, str] = {}
        self._fault = (
            "this model has no chat template; give it a plain prompt, or set chat_template"
        )
        if tokenizer.config.sanitize_control_tokens:
            self._fault = "sanitize_control_tokens, in tokenizer_config.json, is not implemented"
            return
        try:
            self._sources = (
                {"default": own} if own else read_chat_templates(folder, tokenizer.config)
            )
        except ModelError as error:
            self._fault = f"the chat template cannot be read: {error}"

    @property
    def source(self) -> str:
        """The default template, if there is one."""
        source = self._sources.get("default")
        return source if isinstance(source, str) else ""

    def render(self, messages: Sequence[object], params: SamplingParams) -> str:
        """The conversation, up to where the model's words start."""
        use_tools = params.tools is not None and "tool_use" in self._sources
        source = self._sources.get("tool_use" if use_tools else "default")
        if not source or not isinstance(source, str):
            raise RequestError(self._fault)
        switches, continues = params.chat_template_kwargs, params.continue_final_message
        if reserved := sorted(_NOT_VARIABLES & switches.keys()):
            raise RequestError(f"chat_template_kwargs cannot set {reserved[0]}")
        if continues and switches.get("add_generation_prompt"):
            raise RequestError("continue_final_message rules out add_generation_prompt")

        converted = for_template(messages, source)
        if continues:
            _mark_end(converted[-1])
        variables = {
            **self._tokens,
            "documents": None,
            "add_generation_prompt": not continues,
            **switches,
            "messages": converted,
            "tools": params.tools,
        }
        request = {"source": source, "variables": variables, "max_characters": self._max_characters}
        text = self._process.ask("the chat template", request)
        return _up_to_mark(text) if continues else text

    def close(self) -> None:
        self._process.close()


def read_own_template(given: str | None) -> str | None:
    """The source that the `chat_template` setting names or is."""
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        source = Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, RuntimeError) as error:
        why = (
            "it is not UTF-8"
            if isinstance(error, UnicodeError)
            else getattr(error, "strerror", error)
        )
        raise ConfigError(f"chat_template: cannot read {given[:200]!r}: {why}") from None
    if not source.strip():
        raise ConfigError(f"chat_template: {given} is empty")
    return source


def _mark_end(message: Message) -> None:
    content = message["content"]
    if content and isinstance(content, list):
        content[-1]["text"] += _CUT
    else:
        message["content"] = (content or "") + _CUT


def _up_to_mark(text: str) -> str:
    before, mark, after = text.rpartition(_CUT.strip())
    if not mark:
        raise RequestError("continue_final_message: the chat template leaves that message out")
    return before if after.startswith(" ") else before.rstrip()
