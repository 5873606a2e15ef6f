"""The real openai and strands-sglang packages, against a real server."""

import asyncio
import importlib.util
import json
import runpy

import inphase
import openai
import pytest
from edge_support import ROOT, user
from serving_support import SUM, tool

ADDING = {"model": "any", "messages": [user(SUM)], "tools": [tool("add")], "temperature": 0}


@pytest.fixture
def client(tool_server):
    with openai.OpenAI(base_url=f"{tool_server.url}/v1", api_key="unused", max_retries=0) as own:
        yield own


def test_a_chat_with_reasoning_and_a_tool(client):
    (choice,) = client.chat.completions.create(**ADDING).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "hm")
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 17, "b": 25})
    messages = [
        user(SUM),
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "42"},
    ]
    answer = client.chat.completions.create(**ADDING | {"messages": messages}, logprobs=True)
    (choice,) = answer.choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It is 42")
    assert "".join(entry.token for entry in choice.logprobs.content) == "It is 42<|im_end|>"
    assert answer.usage.completion_tokens == 9


def test_a_streamed_chat_adds_up_to_the_same(client):
    with client.chat.completions.stream(**ADDING, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    plain = client.chat.completions.create(**ADDING)
    ours, expected = (each.choices[0].message for each in (streamed, plain))
    assert ours.reasoning_content == expected.reasoning_content
    assert ours.tool_calls[0].function.arguments == expected.tool_calls[0].function.arguments
    assert (streamed.usage, streamed.choices[0].finish_reason) == (plain.usage, "tool_calls")


@pytest.mark.parametrize("stop", [None, ["ab", "e"]])
def test_streamed_text_is_the_plain_text_even_of_broken_characters(client, stop):
    wild = {"model": "any", "prompt": "é", "max_tokens": 300, "temperature": 50, "seed": 3, "n": 3}
    wild |= {"stop": stop, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    plain = client.completions.create(**wild).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(**wild, stream=True)]
    assert len({choice.text for choice in plain}) == 3
    for choice in plain:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.text for chunk in own) == choice.text
        assert [word for chunk in own for word in chunk.logprobs.tokens] == choice.logprobs.tokens
        assert own[-1].finish_reason == choice.finish_reason
        assert stop is None or "e" not in choice.text


def test_an_echo_scores_the_prompt(client, tool_user):
    request = {"model": "any", "prompt": [9, 40, 77], "max_tokens": 0, "echo": True, "logprobs": 0}
    (choice,) = client.completions.create(**request).choices
    expected = [None, *inphase.load(tool_user).logprobs([[9, 40, 77]])[0]]
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)


def test_the_list_of_models(client, tool_user):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        (str(tool_user), 4096)
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": []}, "must be a list of messages"),
        ({"messages": [{"role": "king", "content": ""}]}, "message 1 needs"),
        (
            {"messages": [user([{"type": "image_url", "image_url": {"url": ""}}])]},
            "no vision tower",
        ),
        ({"messages": [user("a" * 5000)]}, "maximum context length"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"frequency_penalty": 3}, "frequency_penalty must be a number from -2 to 2"),
        ({"top_logprobs": 5, "stream": True}, "top_logprobs needs logprobs"),
    ],
)
def test_refusals(client, change, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(**ADDING | change)


@pytest.mark.skipif(not importlib.util.find_spec("strands_sglang"), reason="it needs Python 3.12")
def test_the_strands_example(tool_server, tool_user):
    ask = runpy.run_path(ROOT / "examples/agents/strands_calculator.py")["ask"]
    answer, model = asyncio.run(ask(tool_server.url, str(tool_user), SUM))
    assert answer.startswith("It is 42")
    rollout = model.rollout
    assert [is_output for is_output, _ in rollout.segment_info] == [False, True, False, True]
    expected = [None, *inphase.load(tool_user).logprobs([rollout.token_ids])[0]]
    assert rollout.logprobs == pytest.approx(expected, abs=1e-4)
