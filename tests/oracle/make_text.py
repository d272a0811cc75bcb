"""Write text.json: the token ids that transformers makes of texts and chats.

Needs transformers, and nothing of hpu_runner. From the repository's root:

    python -m tests.oracle.make_text
"""

import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from tests.support.chats import CHATS, write_chat_case
from tests.support.tokenizer_layouts import CASES, TEXTS, write_case


def tokenized(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(text)["input_ids"] for text in TEXTS]
    pair = tokenizer(TEXTS[0], TEXTS[3], truncation=True, max_length=12)
    return {
        "ids": ids,
        "decoded": [tokenizer.decode(each, skip_special_tokens=True) for each in ids],
        "pair": pair["input_ids"],
        "segments": pair.get("token_type_ids"),
        "named": tokenizer.special_tokens_map,
    }


def chat_ids(name, folder):
    _, options, *_, messages = CHATS[name]
    continues = options.get("continue_final_message", False)
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages,
        tools=options.get("tools"),
        continue_final_message=continues,
        **{"add_generation_prompt": not continues, **options.get("chat_template_kwargs", {})},
    )["input_ids"]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        values = {name: tokenized(write_case(name, Path(scratch, name))) for name in CASES}
        for name in CHATS:
            values[f"chat, {name}"] = chat_ids(name, write_chat_case(name, Path(scratch, name)))
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in values.items())
    Path(__file__).with_name("text.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
