"""The fields of a request that ask for structured output, as OpenAI, vLLM and SGLang name them."""

from collections.abc import Callable

from inphase.hf.grammars import Grammar, format_rule, json_rule, regex_rule, text_rule
from inphase.hf.reply_grammar import reply_grammar
from inphase.runtime.messages import printable
from inphase.serving.requests import Fields, Refusal, Served
from inphase.serving.tool_schemas import from_json


def answer_rule(fields: Fields) -> str | None:
    """The rule that the answer must follow, or None if it is free."""
    of_vllm = Fields(fields.get("structured_outputs", dict, {}), "structured_outputs")
    for name in of_vllm.values.keys() - _OF_VLLM.keys():
        raise Refusal(f"structured_outputs.{printable(name[:60])} is not supported")
    rules = {
        name: rule
        for own, readers in ((fields, _READERS), (of_vllm, _OF_VLLM))
        for name, read in readers.items()
        if own.values.get(name, "") not in ("", []) and (rule := read(own, name))
    }
    if len(rules) > 1:
        raise Refusal(f"give only one of {' and '.join(rules)}")
    return next(iter(rules.values()), None)


def text_grammar(served: Served, fields: Fields) -> Grammar | None:
    """Of a completion that is no chat, where nothing is set aside for a thought."""
    rule = answer_rule(fields)
    return None if rule is None else reply_grammar(served.grammars, "", rule, is_chat=False)


def _schema(fields: Fields, name: str) -> str:
    given = fields.values[name]
    return json_rule(from_json(given) if isinstance(given, str) else given)


def _regex(fields: Fields, name: str) -> str:
    return regex_rule(fields.get(name, str))


def _choice(fields: Fields, name: str) -> str:
    if not all(isinstance(each, str) for each in fields.get(name, list)):
        fields.refuse(name, "a list of strings")
    return " | ".join(map(text_rule, fields.values[name]))


_Reader = Callable[[Fields, str], str | None]
_READERS: dict[str, _Reader] = {
    "response_format": lambda fields, name: format_rule(fields.values[name]),
    "json_schema": _schema,
    "guided_json": _schema,
    "regex": _regex,
    "guided_regex": _regex,
    "guided_choice": _choice,
}
_OF_VLLM: dict[str, _Reader] = {
    "json": _schema,
    "regex": _regex,
    "choice": _choice,
    "json_object": lambda own, name: json_rule({"type": "object"}) if own.get(name, bool) else None,
}
