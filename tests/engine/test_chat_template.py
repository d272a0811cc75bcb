import json

import pytest

from hpu_runner import ModelError, RequestError, SamplingParams
from hpu_runner.engine.chat_template import ChatTemplate
from hpu_runner.text.tokenizer import Tokenizer
from tests.support.byte_tokenizer import write_tokenizer

MESSAGES = [
    {"role": "system", "content": "skip me"},
    {"role": "user", "content": "<b>é</b> {{ 1 + 1 }}"},
    {"role": "assistant", "content": "ok"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{% if add_generation_prompt %}go{% endif %}
"""
# From transformers' apply_chat_template.
RENDERED = (
    '<s>\n{"role": "user", "content": "<b>é</b> {{ 1 + 1 }}"}</s>\n'
    '{"role": "assistant", "content": "ok"}</s>\ngo'
)


def template_in(folder, **config):
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "pad_token": None, **config}
    write_tokenizer(folder, "llama")
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    template = ChatTemplate(folder, Tokenizer(folder), max_characters=1000)
    return lambda messages: template.render(messages, SamplingParams())


def test_each_place_of_a_template_renders_as_in_transformers(tmp_path):
    assert template_in(tmp_path, chat_template=TEMPLATE)(MESSAGES) == RENDERED
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    assert template_in(tmp_path, chat_template=named)(MESSAGES) == RENDERED
    (tmp_path / "chat_template.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode())
    assert template_in(tmp_path, chat_template="older")(MESSAGES) == RENDERED


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("", "no chat template"),
        ("{% if %}", "cannot be read"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_reaches_out_refuses_the_request(tmp_path, template, cause):
    with pytest.raises(RequestError, match=cause):
        template_in(tmp_path, chat_template=template)(MESSAGES)


def test_null_in_a_message_is_an_absent_key(tmp_path):
    with_nulls = [message | {"tool_calls": None} for message in MESSAGES]
    assert template_in(tmp_path, chat_template=TEMPLATE)(with_nulls) == RENDERED


def test_a_broken_file_is_named(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text("{,}")
    with pytest.raises(ModelError, match=r"tokenizer_config\.json is not valid JSON"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("message", [{"content": "x"}, {"role": "user"}, "hello"])
def test_a_malformed_message_is_named(tmp_path, message):
    with pytest.raises(RequestError, match="message 2"):
        template_in(tmp_path, chat_template=TEMPLATE)([MESSAGES[0], message])
