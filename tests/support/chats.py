"""Chat templates that use tools and switches, and chats for them.

Each chat is given as a client sends it and, where that differs, as transformers takes it. After a
change here, remake tests/oracle/text.json.
"""

from tests.support.tokenizer_layouts import write_case

WITH_TOOLS = """{{ bos_token }}
{% if tools %}
<turn>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<over>
{% endif %}
{% for message in messages %}
{{ '<turn>' + message.role + '\\n' }}
{%- if message.reasoning_content is defined %}({{ message.reasoning_content }}){% endif %}
{{- '' + message.content }}
{%- if 'tool_calls' in message %}calls:{% for call in message.tool_calls %}
{{ call.function.name }}{% for k, v in call.function.arguments.items() %} {{ k }}={{ v }}
{%- endfor %}{% endfor %}{% endif %}
<over>
{% endfor %}
{% if add_generation_prompt %}
<turn>assistant
{% if enable_thinking is defined and not enable_thinking %}(){% endif %}
{% endif %}
"""
TRIMS = "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }} {{ eos_token }}{% endfor %}"
TAKES_PARTS = (
    "{% for m in messages %}{% for part in m['content'] %}{{ part.text }}|{% endfor %}{% endfor %}"
)
TAKES_BOTH = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text }}|{% endfor %}{% endif %}{% endfor %}"
)
KNOWS_DEVELOPER = "{% for m in messages if m.role == 'developer' %}{{ m.content }}{% endfor %}"
TOOL_USE = {"additional_chat_templates/tool_use.jinja": "{{ tools[0].function.name }}"}

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "<é>", "parameters": {}}}]


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(content, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return says("assistant", content, tool_calls=[call])


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


ASKS = says("user", "the boat")
CONTINUE = {"continue_final_message": True}

# Name: the template, a request's options, its messages, and those that transformers takes.
CHATS = {
    "plain": (WITH_TOOLS, {}, [ASKS]),
    "tools": (WITH_TOOLS, {"tools": TOOLS}, [ASKS]),
    "switch": (WITH_TOOLS, {"chat_template_kwargs": {"enable_thinking": False}}, [ASKS]),
    "no header": (WITH_TOOLS, {"chat_template_kwargs": {"add_generation_prompt": False}}, [ASKS]),
    "continued": (WITH_TOOLS, CONTINUE, [ASKS, says("assistant", "sails ")]),
    "continued, trimmed": (TRIMS, CONTINUE, [ASKS, says("assistant", "the boat ")]),
    "continued, in parts": (TAKES_PARTS, CONTINUE, [says("assistant", parts("the", "boat"))]),
    "reasoning": (WITH_TOOLS, {}, [ASKS, says("assistant", "north", reasoning="sails"), ASKS]),
    "a logged call": (
        WITH_TOOLS,
        {"tools": TOOLS},
        [ASKS, calls(None, '{"port": "Hull"}'), says("tool", parts("low", "tide"))],
        [ASKS, calls("", {"port": "Hull"}), says("tool", "low\ntide")],
    ),
    "calls without arguments": (
        WITH_TOOLS,
        {},
        [calls(None, ""), calls(None, '{"cut'), says("assistant", None, tool_calls=[])],
        [calls("", {}), calls("", {}), says("assistant", "")],
    ),
    "parts, joined": (WITH_TOOLS, {}, [says("user", parts("a", "b"))], [says("user", "a\nb")]),
    "text, as a part": (TAKES_PARTS, {}, [ASKS], [says("user", parts("the boat"))]),
    "text or parts": (TAKES_BOTH, {}, [ASKS, says("user", parts("a", "b"))]),
    "developer": (TRIMS, {}, [says("developer", "a"), ASKS], [says("system", "a"), ASKS]),
    "developer, late": (
        TRIMS,
        {},
        [says("system", "a"), ASKS, says("developer", "b")],
        [says("system", "a\n\nb"), ASKS],
    ),
    "developer, known": (KNOWS_DEVELOPER, {}, [says("developer", "a"), ASKS]),
    "a template for tools": (TOOL_USE, {"tools": TOOLS}, [ASKS]),
    "a template for tools, unused": (TOOL_USE, {}, [ASKS]),
}


def write_chat_case(name, folder):
    write_case("sentencepiece, added" if CHATS[name][0] is TRIMS else "bpe, named", folder)
    template = CHATS[name][0]
    files = {"chat_template.jinja": template}
    if isinstance(template, dict):
        files = {"chat_template.jinja": TRIMS, **template}
    for file, source in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(source, encoding="utf-8")
    return folder
