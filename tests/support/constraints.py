"""A constraint of each kind, and checks of a text that owe nothing to the compiler."""

import json
import re

import jsonschema

ORDER = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "count": {"type": "integer", "minimum": -3, "maximum": 120},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
        "code": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    },
    "required": ["name", "count", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"anyOf": [{"enum": ["é", 2.5, None]}, {"type": "boolean"}]}},
}
LARK = 'start: item ("+" item){0,2}\nitem: /[0-9]/ | "(" /[a-c]{1,2}/ ")"'
GBNF = 'root ::= item ("+" item){0,2}\nitem ::= [0-9] | "(" [a-c]{1,2} ")"'
_SUM = r"([0-9]|\([a-c]{1,2}\))(\+([0-9]|\([a-c]{1,2}\))){0,2}"  # what both grammars allow

CONSTRAINTS = [
    {"json_schema": ORDER},
    {"regex": " ?the [a-z北é]{2,6}(ing)?"},
    {"choice": ["in", "in the", " a", "🙂", 'say "<|end|>"\n']},
    {"grammar": LARK},
    {"grammar": GBNF},
]


def assert_obeys(params, text):
    if params.json_schema is not None:
        jsonschema.validate(json.loads(text), params.json_schema)
    elif params.choice:
        assert text in params.choice
    else:
        assert re.fullmatch(_SUM if params.grammar else params.regex, text), text
