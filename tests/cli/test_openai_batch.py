"""OpenAI's batch files, against the same requests in our own lines."""

import base64
import json

import numpy as np
import pytest

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HI = [{"role": "user", "content": "hi"}]
PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/Unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"Unit": {"enum": ["C"]}},
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in "fg"]


def line(url=CHAT, name="r", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}


@pytest.fixture
def answer(run):
    def answers(*lines, flags=(), command="generate", model="llama"):
        text = "".join((x if isinstance(x, str) else json.dumps(x)) + "\n" for x in lines)
        return run(command, "--input", "-", *flags, model=model, stdin=text).rows

    return answers


def test_a_chat_completion(answer):
    body = {"messages": HI, "seed": 1, "n": 2, "logit_bias": {"50": 2}}
    extra = {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2, "user": "u"}
    own = body | {"max_tokens": 3, "logprobs": 2, "temperature": 1}
    row, ours = answer(line(**body, **extra, stream=False, stop=None), own)
    assert (row["custom_id"], row["error"], row["response"]["status_code"]) == ("r", None, 200)
    completion = row["response"]["body"]
    assert completion["object"] == "chat.completion"
    assert completion["usage"] == {"prompt_tokens": 21, "completion_tokens": 6, "total_tokens": 27}
    for index, (choice, one) in enumerate(zip(completion["choices"], ours["choices"], strict=True)):
        assert (choice["index"], choice["finish_reason"]) == (index, "length")
        assert choice["message"] == {"role": "assistant", "content": one["text"], "refusal": None}
        content = choice["logprobs"]["content"]
        assert [entry["logprob"] for entry in content] == one["logprobs"]
        top = [[bytes(x["bytes"]) for x in entry["top_logprobs"]] for entry in content]
        assert [[x.decode(errors="replace") for x in each] for each in top] == one["top_tokens"]


def test_a_text_completion_takes_openais_defaults_unless_a_flag_is_given(answer):
    lines = [line(COMPLETIONS, prompt=p, logprobs=0, ignore_eos=True) for p in ("a", ["a"], [101])]
    ours = {"prompt": "a", "max_tokens": 16, "ignore_eos": True}
    *rows, own = answer(*lines, ours, flags=["--temperature", 0])
    for row in rows:
        [choice] = row["response"]["body"]["choices"]
        assert choice["text"] == own["text"] and len(choice["logprobs"]["text_offset"]) == 16


def test_formats_and_forced_calls(answer):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": PARAMETERS}}
    named = {"type": "function", "function": {"name": "g"}}
    rows = answer(
        line(messages=HI, response_format=schema, seed=0),
        *(line(messages=HI, tools=TOOLS, tool_choice=c, seed=0) for c in (named, "required")),
    )
    formatted, *calls = (row["response"]["body"]["choices"][0] for row in rows)
    assert json.loads(formatted["message"]["content"]) == {"unit": "C"}
    for choice, names in zip(calls, ("g", "fg"), strict=True):
        [call] = choice["message"]["tool_calls"]
        assert call["function"]["name"] in names and choice["finish_reason"] == "tool_calls"
        assert json.loads(call["function"]["arguments"]) == {"unit": "C"}


def test_a_bad_line_fails_alone_in_the_same_format(answer):
    bad = {
        "should POST to": line("/v1/responses", input="a"),
        "under `hpu-runner embed`": line(EMBEDDINGS, input="a"),
        "takes messages": line(prompt="a"),
        "one prompt": line(COMPLETIONS, prompt=["a", "b"]),
        "echo is not implemented": line(COMPLETIONS, prompt="a", echo=True),
        "unknown key 'audio'": line(messages=HI, audio={}),
        "malformed": line(messages=HI, response_format="json"),
        "names no function": line(messages=HI, tool_choice="required"),
        "top_p": line(messages=HI, top_p=2),
        "not valid JSON": "{oops",
    }
    *rows, good = answer(*bad.values(), line(messages=HI, max_tokens=1))
    for cause, row in zip(bad, rows, strict=True):
        assert cause in row["error"]["message"] and row["response"]["status_code"] == 400
    assert rows[-1]["custom_id"] is None and good["error"] is None


def test_a_batch_resumes_by_custom_id(answer, tmp_path):
    lines, out = [line(name=name, messages=HI, max_tokens=1) for name in "abc"], tmp_path / "out"
    answer(*lines[:2], flags=["--output", out])
    before = out.read_text()
    answer(*lines, flags=["--output", out, "--resume"])
    assert json.loads(out.read_text().removeprefix(before))["custom_id"] == "c"


def test_each_tools_references_are_its_own(answer):
    def tool(name, where=None):
        schema = PARAMETERS | {"properties": {"unit": {"$ref": f"#/{where}/Unit"}}}
        own = {"parameters": schema | {where: {"Unit": {"enum": [name]}}}} if where else {}
        return {"type": "function", "function": {"name": name, **own}}

    tools = [tool("f", "$defs"), tool("g", "$defs"), tool("é", "definitions"), tool("h")]
    [row] = answer(
        line(messages=HI, tools=tools, tool_choice="required", n=24, seed=0, temperature=99)
    )
    calls = (each["message"]["tool_calls"][0] for each in row["response"]["body"]["choices"])
    made = {call["function"]["name"]: call["function"]["arguments"] for call in calls}
    assert made == {name: f'{{"unit": "{name}"}}' for name in "fgé"} | {"h": "{}"}


def test_tokens_that_split_a_character_have_its_bytes(answer):
    chat, text = answer(
        line(messages=HI, choice=["北x"], logprobs=True, top_p=0) | {"metadata": [1]},
        line(COMPLETIONS, prompt="a", choice=["北x"], logprobs=0),
    )
    assert chat["metadata"] == [1]
    content = chat["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in content) == "北x".encode()
    logprobs = text["response"]["body"]["choices"][0]["logprobs"]
    assert logprobs["tokens"] == ["\\xe5", "\\x8c", "\\x97", "x"]
    assert logprobs["top_logprobs"] == [{token: 0} for token in logprobs["tokens"]]
    assert logprobs["text_offset"] == [0, 0, 0, 1]


def test_embeddings(answer):
    bad = {
        "under `hpu-runner generate`": line(messages=HI),
        "input should be": line(EMBEDDINGS, input=[[1]]),
        "max_model_len": line(EMBEDDINGS, input=["a", "x" * 5000]),
        "dimensions can only be": line(EMBEDDINGS, input="a", dimensions=1),
    }
    lines = (
        line(EMBEDDINGS, input=["a", "bc"]),
        line(EMBEDDINGS, input="a", encoding_format="base64"),
    )
    ours = [{"text": text} for text in ("a", "bc")]
    *refused, two, packed, a, bc = answer(
        *bad.values(), *lines, *ours, command="embed", model="bert-cls"
    )
    assert all(cause in row["error"]["message"] for cause, row in zip(bad, refused, strict=True))
    expected = np.array([a["embedding"], bc["embedding"]])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    body = two["response"]["body"]
    assert np.allclose([each["embedding"] for each in body["data"]], expected)
    assert body["usage"] == {"prompt_tokens": 7, "total_tokens": 7}  # with two marks around each
    [vector] = packed["response"]["body"]["data"]
    assert np.allclose(np.frombuffer(base64.b64decode(vector["embedding"]), "<f4"), expected[0])
