"""Chats through an engine: their options, the template's limits and its process."""

import datetime
import os
from pathlib import Path

import psutil
import pydantic
import pytest

from hpu_runner import Engine, RunnerError, SamplingParams
from tests.support.chats import ASKS, CHATS, TOOLS, WITH_TOOLS, says

BRIEF = SamplingParams(max_tokens=2, logprobs=0, ignore_eos=True)
ON_REQUEST = """
{%- if messages[0].content == 'loop' %}
    {% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}
{% elif messages[0].content == 'huge' %}{{ 'a' * 1500000000 }}
{% elif messages[0].content == 'padded' %}{{ messages[0].content.center(1500000000) }}
{% elif messages[0].content == 'long' %}{{ messages[0].content * 1000000 }}
{% endif %}ok"""


@pytest.fixture
def chatting(engine_for, amended):
    def start(template, **settings):
        return engine_for(
            amended("llama", tokenizer_config={"chat_template": template, **settings})
        )

    return start


def test_a_logged_tool_call_runs(chatting):
    *_, logged, converted = CHATS["a logged call"]
    answer = pydantic.create_model("Answer", role=str, content=str | None, tool_calls=list)
    appended = [logged[0], answer(**logged[1]), logged[2]]
    first, *others = chatting(WITH_TOOLS).generate([converted, logged, appended], BRIEF)
    assert first.error is None and others == [first] * 2


@pytest.mark.parametrize("beams", [1, 2])
def test_tools_and_switches_reach_the_template(chatting, beams):
    engine = chatting("{{ tools[0].function.name }}{{ mood }}{{ messages[0].content }}.")
    plain = BRIEF.replace(num_beams=beams)
    options = {"tools": TOOLS, "chat_template_kwargs": {"mood": "!"}}
    params = [plain.replace(**options, continue_final_message=True), plain]
    chat, text = engine.generate([[ASKS], "tide!the boat"], params)
    assert chat.error is None and chat == text


def test_what_a_chat_cannot_have_is_named(chatting):
    continues = {"continue_final_message": True}
    cases = [
        ("text", {"tools": TOOLS}, "tools is for the chat template"),
        ([5], continues, "continue_final_message is for the chat template"),
        ([ASKS], {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ([ASKS], continues | {"chat_template_kwargs": {"add_generation_prompt": 1}}, "rules out"),
        ([ASKS], continues, "leaves that message out"),
        ([says("user", [{"type": "image_url"}])], {}, "type 'image_url'"),
        ([says("user", [{"type": "text"}])], {}, "should have its text"),
        ([says("user", 5)], {}, "should be text"),
        ([says("assistant", "", tool_calls="f")], {}, "should be a list"),
        ([says("user", "a", notes={(1, 2): 3})], {}, "only what JSON can"),
    ]
    engine = chatting("ok")
    for prompt, options, cause in cases:
        assert cause in engine.generate([prompt], BRIEF.replace(**options))[0].error
    [dated] = engine.generate([[says("user", "a", sent=datetime.date.min)]], BRIEF)
    assert dated.error is None
    [refused] = chatting("ok", sanitize_control_tokens=True).generate([[ASKS]], BRIEF)
    assert "sanitize_control_tokens" in refused.error


@pytest.mark.parametrize(
    ("words", "limit"),
    [("loop", "2 seconds"), ("huge", "512 MiB"), ("padded", "512 MiB"), ("long", "max_model_len")],
)
@pytest.mark.timeout(60)
def test_a_template_is_stopped_at_a_stated_limit(chatting, words, limit):
    prompts = [[ASKS], [says("user", words)], [ASKS], "ok"]
    before, refused, after, right = chatting(ON_REQUEST).generate(prompts, BRIEF)
    assert limit in refused.error
    assert before == after == right


def test_files_are_read_at_load_whatever_the_current_folder_becomes(
    engine_for, checkpoint, monkeypatch, tmp_path
):
    monkeypatch.chdir(checkpoint("llama").parent)
    engine = engine_for(Path(checkpoint("llama").name))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    [result] = engine.generate([[ASKS]], BRIEF)
    assert result.error is None
    assert (engine._loop.runner.model_folder / "config.json").exists()


def test_the_templates_process_is_replaced_if_lost_and_ends_with_the_engine(checkpoint):
    me = psutil.Process(os.getpid())
    others = set(me.children())
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu", threads=1) as engine:
        first = engine.generate([[ASKS]], BRIEF)
        [worker] = set(me.children()) - others
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        assert engine.generate([[ASKS]], BRIEF) == first
    assert set(me.children()) <= others
    with pytest.raises(RunnerError, match="closed"):
        engine.generate([[ASKS]], BRIEF)
    assert set(me.children()) <= others
