"""Reasoning and tool calls, read back from what each family's real templates write."""

import json
import random

import pytest
from edge_support import assistant, published_template, user
from hypothesis import given, settings
from hypothesis import strategies as st
from inphase.data.dialect import Dialect
from inphase.data.turn_spans import TargetWriter
from inphase.hf.reply_grammar import opens_thought
from inphase.hf.template import ChatTemplate
from inphase.serving.harmony import open_header, split_harmony
from inphase.serving.reply_parts import Parts, asks_for_bare_calls, split_reply
from inphase.serving.tool_calls import Call

BAR = "\uff5c"
DSML = f"{BAR}DSML{BAR}"
ENDS = [
    "<|im_end|>",
    "<|observation|>",
    "<|user|>",
    "<|eot_id|>",
    "</s>",
    f"<{BAR}end▁of▁sentence{BAR}>",
]
TEXTS = [
    *(
        "7",
        "true",
        "null",
        "",
        " ",
        "\n",
        "é你😀",
        '"',
        "'",
        "\\",
        "\\n",
        "{",
        "}",
        ";",
        "<b>&amp;",
    ),
    *('{"name": "f"}', "</tool_call>", "<tool_call>", "</parameter>.", "</function>.", "```"),
    "</arg_value>.",
]


def text(rng):
    return "".join(rng.choices(TEXTS, k=rng.randint(1, 4)))


def nested(rng):
    return {text(rng): [rng.random(), None, True, {"a": text(rng)}]}


KINDS = {
    "text": ({"type": "string"}, text),
    "count": ({"type": "integer"}, lambda rng: rng.randint(-(10**12), 10**12)),
    "size": ({"type": "number"}, lambda rng: rng.choice([0.5, 3, 1e-30, -2e22])),
    "on": ({"type": "boolean"}, lambda rng: rng.random() < 0.5),
    "all": ({"type": "array"}, lambda rng: [text(rng), nested(rng)][: rng.randint(0, 2)]),
    "shape": ({"$ref": "#/$defs/Shape"}, nested),
    "level": ({"$ref": "#/$defs/Level"}, lambda rng: rng.randint(1, 2)),
    "digit": ({"enum": ["1", "2"]}, lambda rng: rng.choice("12")),
    "either": (
        {"oneOf": [{"type": "integer"}, {"type": "boolean"}]},
        lambda rng: rng.choice([4, False]),
    ),
    "maybe": ({"type": ["string", "null"]}, lambda rng: rng.choice([None, "7", "none"])),
    "limit": (
        {"anyOf": [{"type": "null"}, {"type": "integer"}]},
        lambda rng: rng.choice([None, 7]),
    ),
    "note": ({"type": "string", "nullable": True}, lambda rng: rng.choice([None, "true"])),
    "both": ({"allOf": [{"$ref": "#/$defs/Shape"}]}, nested),
    "fixed": ({"const": 3}, lambda rng: 3),
}
SCHEMA = {
    "type": "object",
    "properties": {name: schema for name, (schema, _) in KINDS.items()},
    "$defs": {
        "Shape": {"type": "object", "anyOf": [{"$ref": "#/$defs/Shape"}]},
        "Level": {"enum": [1, 2]},
    },
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": SCHEMA}}]


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3_1"),
        *("llama3_2", "deepseekv3_v4", "deepseekv3_v6", "deepseekv4_1_flash", "v3.2", "v4"),
        *("qwen3_8", "glm4moe", "glm4_7", "glm5", "glm5_2", "mistral_medium_3_5"),
    ],
)
def test_generated_calls_are_read_back_from_the_real_template(name):
    """V3.2 and V4 publish no template. Their markers differ from V4.1's only in their names."""
    block = {"v3.2": "function_calls", "v4": "tool_calls"}.get(name)
    source = published_template("deepseekv4_1_flash" if block else name)
    dialect = Dialect(ChatTemplate(source, name, {"bos_token": "", "eos_token": "</s>"}, ENDS))
    writer, rng = TargetWriter(dialect), random.Random(name)
    prompt = dialect.render([user("Hi")], TOOLS, asks=True)
    is_llama, thinks = (
        name.startswith("llama"),
        name in ("qwen3", "qwen3_5_think", "qwen3_8") or "glm" in name,
    )
    for _ in range(40):
        calls = [
            Call(
                "f", {key: KINDS[key][1](rng) for key in rng.sample(list(KINDS), rng.randint(0, 5))}
            )
            for _ in range(1 if is_llama else rng.randint(1, 3))
        ]
        expected = Parts("So.\nHm." * thinks, "" if is_llama else rng.choice(["", "Well."]), calls)
        listed = [{"type": "function", "function": vars(call)} for call in calls]
        turn = assistant(expected.content, reasoning_content=expected.reasoning, tool_calls=listed)
        whole, ((start, end, _),) = writer.write([user("Hi"), turn], TOOLS, [1])
        reply = whole[start:end]
        for ending in ENDS:
            reply = reply.removesuffix(ending)
        if block:
            reply = reply.replace(f"{DSML} calls", DSML + block).replace(f"{DSML} ", DSML)
        how = opens_thought(prompt), TOOLS
        parts = split_reply(reply, *how, True, asks_for_bare_calls(prompt))
        assert parts == expected
        assert [json.dumps(call.arguments) for call in parts.calls] == [
            json.dumps(call.arguments) for call in calls
        ]
        begun = split_reply(reply[: rng.randrange(len(reply))], *how, False)
        assert parts.content.startswith(begun.content)
        assert begun.calls == calls[: len(begun.calls)]


ONE = [Call("f", {"count": 1})]
AS_JSON = '{"name": "f", "parameters": {"count": 1}}'


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (f"<|python_tag|>{AS_JSON}; {AS_JSON}", ONE * 2),
        (AS_JSON.replace('"', "'"), ONE),
        (f"<tool_call>\n{AS_JSON}\n", ONE),
        ('<tool_call>{"name": "f", "arguments": "{\\"count\\": 1}"}</tool_call>', ONE),
        ('<tool_call>{"name": "f", "arguments": ""}</tool_call>', [Call("f", {})]),
        ("<tool_call><function=f><parameter=count>1</function></tool_call>", ONE),
        (
            "<tool_call><function=f><parameter=count>\n1\n<parameter=size>\n1e999\n</function>",
            [Call("f", {"count": 1, "size": "1e999"})],
        ),
        (f'<{DSML}tool_calls><{DSML}invoke name="f">{{"count": 1}}</{DSML}invoke>', ONE),
    ],
)
def test_what_sglang_and_vllm_forgive_is_a_call(reply, calls):
    assert split_reply(reply, False, TOOLS, True) == Parts("", "", calls)


def test_kimi_s_calls_keep_their_ids():
    calls = [Call("f", {"count": 1}, "functions.f:0"), Call("a.b-c", {}, "functions.a.b-c:1")]
    written = "".join(
        f"<|tool_call_begin|>{call.id}<|tool_call_argument_begin|>"
        f"{json.dumps(call.arguments)}<|tool_call_end|>"
        for call in calls
    )
    reply = f"Well.<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>"
    assert split_reply(reply, False, TOOLS, True) == Parts("", "Well.", calls)
    assert split_reply(reply[:-3], False, TOOLS, False) == Parts("", "Well.", [])


MINIMAX = (
    '<minimax:tool_call>\n<invoke name="f">\n<parameter name="count">1</parameter>\n</invoke>\n'
    '<invoke name="f">\n<parameter name="text">7</parameter>.</parameter>\n</invoke>\n'
    "</minimax:tool_call>"
)
MISTRAL = (
    '[TOOL_CALLS] [{"name": "f", "arguments": {"count": 1}, "id": "abcdefghi"}, '
    '{"name": "f", "arguments": {"text": "7</parameter>."}}]'
)
NEWER_MISTRAL = (
    '[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"text": "7</parameter>."}'
)


@pytest.mark.parametrize("written", [MINIMAX, MISTRAL, NEWER_MISTRAL], ids=lambda x: x[:14])
def test_the_calls_of_minimax_and_mistral(written):
    calls = [Call("f", {"count": 1}), Call("f", {"text": "7</parameter>."})]
    reply = f"Well.{written}"
    assert split_reply(reply, False, TOOLS, True) == Parts("", "Well.", calls)
    for end in range(5, len(reply)):
        begun = split_reply(reply[:end], False, TOOLS, False)
        assert begun == Parts("", "Well.", calls[: len(begun.calls)])
    assert split_reply(reply[:30], False, TOOLS, True) == Parts("", reply[:30], [])


def test_gpt_oss_s_replies_are_read_back_from_its_template():
    ends = ["<|end|>", "<|call|>", "<|return|>"]
    dialect = Dialect(ChatTemplate(published_template("gptoss"), "gptoss", {}, ends))
    tools = [{"type": "function", "function": {"name": "f", "description": "F"}}]
    header = open_header(dialect.render([user("Hi")], tools, asks=True))
    assert header == ""
    call = Call("f", {"text": "to=g <|message|>", "count": 1})
    for expected in (Parts("So.\nHm.", "Well.", []), Parts("Hm.", "", [call])):
        listed = [{"type": "function", "function": vars(each)} for each in expected.calls]
        turn = assistant(expected.content, reasoning_content=expected.reasoning)
        turn |= {"tool_calls": listed} if listed else {}
        whole, ((start, end, _),) = TargetWriter(dialect).write([user("Hi"), turn], tools, [1])
        reply, stop, rest = whole[start:end].rpartition("<|call|>" if listed else "<|return|>")
        assert (bool(stop), rest) == (True, "")
        assert split_harmony(reply, tools, True) == expected
        for cut in range(len(reply)):
            begun = split_harmony(reply[:cut], tools, False)
            assert expected.reasoning.startswith(begun.reasoning)
            assert (expected.content.startswith(begun.content), begun.calls) == (True, [])


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.f <|constrain|>json<|message|>{"count": 1}',
            Parts("", "Wait.", [Call("f", {"count": 1})]),
        ),
        ('<|channel|>commentary to=functions.f<|message|>{"cou', Parts("", '{"cou', [])),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|chan", Parts("Hm.", "", [])),
        ("No header.", Parts("", "No header.", [])),
    ],
)
def test_what_gpt_oss_writes_itself(reply, expected):
    assert split_harmony(reply, TOOLS, True) == expected


def test_a_call_ends_a_thought_that_is_never_closed():
    reply = f"Hm.<tool_call>{AS_JSON}</tool_call>"
    assert split_reply(reply, True, TOOLS, True) == Parts("Hm.", "", ONE)


def test_plain_json_is_no_call_from_a_model_that_marks_its_calls():
    prompt = ChatTemplate(published_template("qwen3"), "", {}, []).render([user("Hi")], TOOLS, True)
    assert split_reply(AS_JSON, False, TOOLS, True, asks_for_bare_calls(prompt)).content == AS_JSON


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": </tool_call>',
        '<tool_call>{"name": "f", "arguments": 3}</tool_call>',
        "<tool_call><function=f>1</function></tool_call>",
        'cut off: <tool_call>{"name": "f"',
        "cut off: <tool_call><function=f><parameter=text>rm -r /tmp/a",
        "cut off: <tool_call>f<arg_key>text</arg_key><arg_value>rm -r /tmp/a",
        "cut off: <tool_call>f",
        "<tool_call>no call at all</tool_call>",
        '{"name": "Ada", "age": 36}',
    ],
)
def test_a_broken_call_stays_in_the_content(text):
    assert split_reply(text, False, TOOLS, True) == Parts("", text, [])


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"}', " ", "\n", "a", "<"]
WORDS += [AS_JSON, "<|python_tag|>", "<function=f>", "</function>"]
WORDS += ["<tool_call>f<arg_key>a</arg_key><arg_value>", "</arg_value>"]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS), max_size=9).map("".join), st.booleans())
def test_a_stream_never_takes_anything_back(text, is_thinking):
    whole = split_reply(text, is_thinking, TOOLS, True)
    for end in range(len(text) + 1):
        part = split_reply(text[:end], is_thinking, TOOLS, False)
        assert whole.reasoning.startswith(part.reasoning)
        assert whole.content.startswith(part.content)
        assert whole.calls[: len(part.calls)] == part.calls
