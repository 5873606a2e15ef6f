"""The grammar of a forced tool call, in the model's own format.

The format is read off the chat template, by rendering calls whose names and values are markers.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inphase._engine import InputError
from inphase.data.encoder import Encoder
from inphase.hf.grammars import ANY_TEXT, Grammars, json_rule, text_rule
from inphase.hf.schema_parts import standalone
from inphase.serving.harmony import split_harmony
from inphase.serving.reply_parts import split_reply
from inphase.serving.requests import Refusal
from inphase.serving.tool_calls import READERS
from inphase.serving.tool_schemas import Parameters

_QUESTION, _NAME, _NUMBER = "Qxquestion", "Qxname", 918273645
_KEYS, _TEXTS = ("Qxfirst", "Qxsecond"), ("Qxone", "Qxtwo")
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": _NAME,
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
_OPENING = re.compile("|".join(map(re.escape, [*READERS, " to=functions."])))
_MOST_TAGGED_PARAMETERS = 256

Schema = dict[str, Any]
Function = dict[str, Any]


class _UnknownFormat(Exception):
    pass


def call_rules(
    grammars: Grammars,
    encoder: Encoder,
    variables: dict[str, Any],
    functions: list[Function],
    may_repeat: bool,
) -> str:
    """Defines the rule `calls`: a call of one of the functions, or with `may_repeat` several."""
    for id in ("call00000", f"functions.{_NAME}:0"):  # as Mistral's and as Kimi's templates want it
        try:
            probe = _Probe(grammars, encoder, variables, id)
            define = probe.definer()
        except (InputError, _UnknownFormat):
            continue
        rules = [define(f"call{n}", function) for n, function in enumerate(functions)]
        between = probe.separator() if may_repeat else None
        more = "" if between is None else f" ({grammars.literal(between)} call)*"
        choices = " | ".join(f"call{n}" for n in range(len(functions)))
        return "\n".join([f"calls: call{more}", f"call: {choices}", *rules])
    raise Refusal(
        "tool_choice cannot force a call, as this chat template writes none that is known"
    )


@dataclass(frozen=True)
class _Probe:
    grammars: Grammars
    encoder: Encoder
    variables: dict[str, Any]
    id: str

    def write(self, arguments: dict[str, Any], calls: int = 1) -> str:
        """A reply of so many calls, from the first one's opening to before the turn's end."""
        function = {"name": _NAME, "arguments": arguments}
        listed = [{"id": self.id, "type": "function", "function": function}] * calls
        chat: list[dict[str, Any]] = [{"role": "user", "content": _QUESTION}]
        chat.append({"role": "assistant", "content": "", "tool_calls": listed})
        whole = self.encoder.render_chat(chat, _TOOLS, self.variables, asks=False)
        reply = whole.rpartition(_QUESTION)[2]
        if not (opening := _OPENING.search(reply) or re.search(r"\{", reply)):
            raise _UnknownFormat
        reply = reply[opening.start() :]
        for end in self.grammars.ends:
            reply = reply.partition(self.grammars.tokenizer.decode([end]) or "\0")[0]
        return reply.rstrip()

    def separator(self) -> str | None:
        """What stands between two calls, if they are otherwise written as one alone is."""
        one = self.write({})
        try:
            two = self.write({}, calls=2)
        except InputError:
            return None
        found = re.fullmatch(rf"{re.escape(one)}(\s*){re.escape(one)}", two)
        return found[1] if found else None

    def definer(self) -> Callable[[str, Function], str]:
        arguments = dict(zip(_KEYS, _TEXTS, strict=True))
        text = self.write(arguments)
        is_harmony = text.startswith(" to=")
        parts = (
            split_harmony(text, _TOOLS, True)
            if is_harmony
            else split_reply(text, None, _TOOLS, True)
        )
        if [(call.name, call.arguments) for call in parts.calls] != [(_NAME, arguments)]:
            raise _UnknownFormat
        for separators in ((", ", ": "), (",", ":")):
            before, found, after = text.partition(json.dumps(arguments, separators=separators))
            if found:
                return _JsonCalls(self.grammars, before, after).define
        return _TaggedCalls(self, text).define


def _named(grammars: Grammars, text: str, function: Function) -> str:
    name = str(function["name"])
    if not re.fullmatch(r"[\w.:/-]+", name):
        raise Refusal(
            f"a call of {json.dumps(name[:60])} cannot be forced, as that is no plain name"
        )
    return grammars.literal(text.replace(_NAME, name))


def _schema_of(function: Function) -> Schema:
    schema = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(schema, dict):
        raise Refusal("a tool's parameters must be a JSON Schema")
    # A function takes only the parameters that it lists, unless its schema says otherwise.
    is_plain = schema.get("properties") and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return {"additionalProperties": False} | schema if is_plain else schema


@dataclass(frozen=True)
class _JsonCalls:
    """The arguments are one JSON object."""

    grammars: Grammars
    before: str
    after: str

    def define(self, rule: str, function: Function) -> str:
        before, after = (_named(self.grammars, x, function) for x in (self.before, self.after))
        body = json_rule(_schema_of(function) | {"type": "object"}, not function.get("strict"))
        return f"{rule}: {before} {rule}_body {after}\n{rule}_body: {body}"


class _TaggedCalls:
    """Each argument stands between tags: a string as it is, and any other value as JSON."""

    def __init__(self, probe: _Probe, text: str) -> None:
        self._grammars = probe.grammars
        markers = (_KEYS[0], _TEXTS[0], _KEYS[1], _TEXTS[1])
        found = re.fullmatch("(?s)(.*)" + "(.*)".join(markers) + "(.*)", text)
        of_number = re.search(f"(?s){_KEYS[0]}(.*){_NUMBER}", probe.write({_KEYS[0]: _NUMBER}))
        if not found or not of_number:
            raise _UnknownFormat
        self._opening, self._before_text, between, _, ending = found.groups()
        self._before_json = of_number[1]
        self._closing_tag = between[: between.find(">") + 1]
        if not self._closing_tag or not ending.startswith(self._closing_tag):
            raise _UnknownFormat
        self._between = between.removeprefix(self._closing_tag)
        self._ending = ending.removeprefix(self._closing_tag)
        self._empty = probe.write({})

    def define(self, rule: str, function: Function) -> str:
        """The arguments come in the schema's order, and those that it does not require may lack."""
        schema = _schema_of(function)
        declared = Parameters([{"function": function}], function["name"])
        properties, required = declared.listed()
        if len(properties) > _MOST_TAGGED_PARAMETERS:
            raise Refusal(f"a forced call may have at most {_MOST_TAGGED_PARAMETERS} parameters")
        opening, between, ending, empty = (
            _named(self._grammars, text, function)
            for text in (self._opening, self._between, self._ending, self._empty)
        )
        rules, firsts = [f"{rule}_after{len(properties)}: {ending}"], []
        is_first = True  # whether all before it may lack
        for n, (name, own) in enumerate(properties.items()):
            argument, rest = f"{rule}_argument{n}", f"{rule}_after{n + 1}"
            rules += self._argument(argument, name, own, declared, schema, function)
            mark = "" if name in required else "?"
            rules.append(f"{rule}_after{n}: ({between} {argument}){mark} {rest}")
            firsts += [f"{opening} {argument} {rest}"] if is_first else []
            is_first &= name not in required
        choices = [*firsts, *([empty] if is_first else [])]
        return "\n".join([f"{rule}: {' | '.join(choices)}", *rules])

    def _argument(
        self, rule: str, name: str, own: Any, declared: Parameters, root: Schema, function: Function
    ) -> list[str]:
        literal, value = self._grammars.literal, f"{rule}_value"
        closing = literal(self._closing_tag)
        choices = declared.text_choices(name)
        if choices is None:
            body = json_rule(standalone(own, root | {"type": "object"}), not function.get("strict"))
            return [
                f"{rule}: {literal(name + self._before_json)} {value} {closing}",
                f"{value}: {body}",
            ]
        head = f"{rule}: {literal(name + self._before_text)} {value}"
        if choices:
            return [f"{head} {closing}", f"{value}: {' | '.join(map(text_rule, choices))}"]
        return [head, self._grammars.text_through(value, self._closing_tag, _text_within(own))]


def _text_within(schema: object) -> str:
    """The rule for a string of the lengths that its schema allows."""
    given = schema if isinstance(schema, dict) else {}
    least, most = given.get("minLength", 0), given.get("maxLength")
    if type(least) is not int or not isinstance(most, int | None) or (least, most) == (0, None):
        return ANY_TEXT
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"
