"""Reasoning and tool calls, read back from what Qwen's real templates write."""

import pytest
from edge_support import assistant, published_template, user
from hypothesis import given, settings
from hypothesis import strategies as st
from inphase.serving.reply_parts import Call, Parts, opens_thought, split_reply
from inphase.template import ChatTemplate

ARGUMENTS = {"text": "7", "code": "a\n  <b>\n", "n": 7, "x": 0.5, "on": True, "all": [1, {"é": 2}]}
TYPES = {"text": "string", "code": "string", "n": "integer", "x": "number", "on": "boolean"}
SCHEMA = {"properties": {name: {"type": TYPES.get(name, "array")} for name in ARGUMENTS}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CALLS = [Call("f", ARGUMENTS), Call("g", {})]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think"])
def test_a_rendered_turn_is_read_back(name):
    template = ChatTemplate(published_template(name), name, {}, [])
    calls = [{"type": "function", "function": vars(call)} for call in CALLS]
    turn = assistant("Let me see.", reasoning_content="So.\nHm.", tool_calls=calls)
    prompt = template.render([user("Hi")], TOOLS, add_generation_prompt=True)
    reply = template.render([user("Hi"), turn], TOOLS).removeprefix(prompt).partition("<|im_end")[0]
    reasoning = "" if name == "qwen2_5" else "So.\nHm."
    assert split_reply(reply, opens_thought(prompt), TOOLS, True) == Parts(
        reasoning, "Let me see.", CALLS
    )


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": </tool_call>',
        '<tool_call>{"name": "f", "arguments": 3}</tool_call>',
        "<tool_call><function=f><parameter=n>1</function></tool_call>",
        'cut off: <tool_call>{"name": "f"',
    ],
)
def test_a_broken_call_stays_in_the_content(text):
    assert split_reply(text, False, TOOLS, True) == Parts("", text, [])


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"}', " ", "\n", "a", "<"]


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS), max_size=9).map("".join), st.booleans())
def test_a_stream_never_takes_anything_back(text, is_thinking):
    whole = split_reply(text, is_thinking, TOOLS, True)
    for end in range(len(text) + 1):
        part = split_reply(text[:end], is_thinking, TOOLS, False)
        assert whole.reasoning.startswith(part.reasoning)
        assert whole.content.startswith(part.content)
        assert whole.calls[: len(part.calls)] == part.calls
