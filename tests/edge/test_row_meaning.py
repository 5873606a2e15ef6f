"""The fields by which other trainers carry text, reasoning, masks and weights are honoured."""

import itertools
import json
import random
import re

import inphase
import pytest
import torch
from edge_support import (
    END_OF_TURN,
    assistant,
    byte_tokenizer,
    call,
    make_encoder,
    prompts,
    published_template,
    targets,
    user,
    write_model_files,
    write_rows,
)
from inphase import InputError
from tokenizers import processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

END = "<|im_end|>"
BOS = "<|begin_of_text|>"
SYSTEM = {"role": "system", "content": "S"}
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(template):
        if template not in made:
            path = tmp_path_factory.mktemp("templates") / "model"
            made[template] = write_model_files(path, template and published_template(template))
        return made[template]

    return folder


@pytest.fixture
def learnt(folders, tmp_path):
    """A row's text, with what is trained in brackets, and after those any weight but 1."""

    def show(row, template="qwen2_5", **options):
        (example,) = targets(write_rows(tmp_path / "a", [row]), folders(template), **options).rows
        weights = example.weights or [1] * len(example.tokens)
        factors = [on * weight for on, weight in zip(example.loss_mask, weights, strict=True)]
        shown = ""
        for factor, run in itertools.groupby(
            zip(example.tokens, factors, strict=True), lambda t: t[1]
        ):
            text = byte_tokenizer().decode([token for token, _ in run], skip_special_tokens=False)
            shown += f"⟦{text}⟧{'' if factor == 1 else factor}" if factor else text
        return shown

    return show


def text_part(value, **more):
    return {"type": "text", "text": value, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


CALLING = chat(
    user("Q"),
    assistant("So", tool_calls=[call(a=1), call(a=2)]),
    {"role": "tool", "content": "R"},
    assistant("A"),
    tools=[{"type": "function", "function": ADD}],
)
CALL_TEXTS = [json.dumps(call(a=n)["function"]) for n in (1, 2)]
CHOOSING = "x or y?\nA. x\nB. y"
THINKING = chat(user("Q"), assistant("A", reasoning_content="T"))


def calling(*middle, **more):
    return CALLING | chat(user("Q"), *middle, assistant("A"), **more)


@pytest.mark.parametrize(
    ("row", "same"),
    [
        ({"instruction": "I", "context": "C", "response": "A"}, {"prompt": "I\nC", "label": "A"}),
        ({"question": "I", "context": ["B", "C"], "answer": 1}, {"prompt": "I\nB\nC", "label": 1}),
        ({"prompt": "I", "input": "C", "output": "A"}, {"prompt": "I\nC", "label": "A"}),
        ({"prompt": "C? I", "context": "C?", "label": "A"}, {"prompt": "C? I", "label": "A"}),
        ({"article": "C", "question": "I", "answer": "A"}, {"prompt": "I\nC", "label": "A"}),
        ({"instruction": "I", "question": "C", "answer": "A"}, {"prompt": "I\nC", "label": "A"}),
        ({"prompt": "Q", "generation": "A"}, {"prompt": "Q", "label": "A"}),
        *(
            ({"question": "x or y?", "answer": "B"} | choices, {"prompt": CHOOSING, "label": "B"})
            for choices in (
                {"choices": ["x", "y"]},
                {"choices": "['x' 'y']"},
                {"choices": {"text": ["x", "y"], "label": ["A", "B"]}},
                {"options": {"A": "x", "B": "y", "C": None}},
                {"options": ["A. x", "B. y"]},
                {"options": ["x", "y"], "question": CHOOSING},
            )
        ),
        ({"input": "Q", "reasoning_content": "T", "content": "A"}, THINKING),
        (
            {"instructions": "S", "input": "Q", "output": "A"},
            chat(SYSTEM, user("Q"), assistant("A")),
        ),
        (chat(user("Q"), assistant("T", channel="analysis"), assistant("A")), THINKING),
        (
            {
                "input": [user([{"type": "input_text", "text": "Q"}])],
                "output": [
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "T"}]},
                    assistant([{"type": "output_text", "text": "A"}], type="message"),
                ],
            },
            THINKING,
        ),
        (
            calling(
                assistant("So"),
                *(
                    {"type": "function_call", "name": "add", "arguments": f'{{"a": {n}}}'}
                    for n in (1, 2)
                ),
                {"type": "function_call_output", "call_id": "c", "output": "R"},
            ),
            CALLING,
        ),
        (
            calling({"from": "function_call", "value": f"<think>\nT\n</think>\n{CALL_TEXTS[0]}"}),
            calling(assistant("", reasoning_content="T", tool_calls=[call(a=1)])),
        ),
        (CALLING | {"tools": None, "chat_template_kwargs": {"tools": CALLING["tools"]}}, CALLING),
        (
            chat(SYSTEM | {"tools": [ADD]}, *CALLING["messages"]),
            CALLING | chat(SYSTEM, *CALLING["messages"]),
        ),
        ({"system": "S", "question": "Q", "answer": "A"}, chat(SYSTEM, user("Q"), assistant("A"))),
        (
            chat(user("Q"), assistant("A"), system_prompt="S", images=[]),
            chat(SYSTEM, user("Q"), assistant("A")),
        ),
        (
            {"query": "Q", "response": "A", "history": [["a", "b"]]},
            {"prompt": [user("a"), assistant("b"), user("Q")], "label": "A"},
        ),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, chat(user("Q"), assistant("A"))),
        (chat(user("Q"), assistant(None, refusal="A")), chat(user("Q"), assistant("A"))),
        (chat(user("Q"), assistant("A", reasoning="T")), THINKING),
        (chat(user("Q"), assistant("A", thinking="T")), THINKING),
        (
            chat(
                user([{"type": "text", "value": "Q"}]) | {"loss_weight": 0.0},
                assistant([{"type": "reasoning", "value": "T"}, {"type": "text", "value": "A"}]),
            ),
            THINKING,
        ),
        (
            calling(
                assistant("So"),
                *({"role": "tool_call", "content": text} for text in CALL_TEXTS),
                {"role": "tool_response", "content": "R"},
            ),
            CALLING,
        ),
        (
            calling(
                assistant(
                    [text_part("So"), *({"type": "tool_call", "value": t} for t in CALL_TEXTS)]
                ),
                {"role": "tool", "content": [text_part("R")]},
                tools=None,
                functions=[ADD],
            ),
            CALLING,
        ),
        (
            calling(
                assistant(
                    [text_part("So")]
                    + [{"type": "tool_use", "name": "add", "input": {"a": n}} for n in (1, 2)]
                ),
                user([{"type": "tool_result", "content": "R"}]),
            ),
            CALLING,
        ),
        *(
            (
                calling(assistant("", tool_calls=[{"function": {"name": "add", **arguments}}])),
                calling(assistant("", tool_calls=[call()])),
            )
            for arguments in ({"arguments": ""}, {"arguments": None}, {})
        ),
    ],
)
@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
@pytest.mark.mostly_slow(quick=25)
def test_another_trainers_spelling_is_learnt_as_the_plain_one(row, same, template, learnt):
    assert learnt(row, template) == learnt(same, template)


OFF = [{key: 0} for key in ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")]
OFF += [{key: False} for key in ("loss", "train", "training")]


@pytest.mark.parametrize("off", OFF, ids=str)
def test_a_turn_that_is_switched_off_is_not_trained(off, learnt):
    text = learnt(chat(user("Q"), assistant("no", **off), user("Q"), assistant("yes")))
    assert text.count("⟦") == 1 and text.endswith(f"⟦yes{END}⟧\n")


DETAIL = [{"begin_offset": 2, "end_offset": 3, "train": True}]


@pytest.mark.parametrize(
    ("row", "ending"),
    [
        (chat(user("Q"), assistant("A", loss_weight=0.5)), f"⟦A{END}⟧0.5\n"),
        (chat(user("Q"), assistant("A", weight=4), loss_weight=0.5), f"⟦A{END}⟧2.0\n"),
        (
            chat(user("Q"), assistant("T", channel="analysis", weight=0), assistant("A")),
            f"⟦<think>\n⟧T⟦\n</think>\n\nA{END}⟧\n",
        ),
        (chat(user("Q"), assistant("A", loss=True, loss_scale=2)), f"⟦A{END}⟧2.0\n"),
        (
            chat(user("Q") | {"train": True}, assistant("A", train=False)),
            f"⟦Q{END}⟧\n<|im_start|>assistant\nA{END}\n",
        ),
        (
            chat(user("Q") | {"weight": 1}, assistant("A")),
            f"\nQ{END}\n<|im_start|>assistant\n⟦A{END}⟧\n",
        ),
        (
            chat(user("Q"), assistant([text_part("no ", train=False), text_part("yes")])),
            f"\nno ⟦yes{END}⟧\n",
        ),
        (chat(user("Q"), assistant("abcdef", train_detail=DETAIL)), f"\nab⟦cd⟧ef⟦{END}⟧\n"),
        (
            chat(
                user("Q"),
                assistant("A", reasoning_content=[text_part("x", weight=0), text_part("y")]),
            ),
            f"⟦<think>\n⟧x⟦y\n</think>\n\nA{END}⟧\n",
        ),
        ({"prompt": [user("Q"), assistant("en")], "completion": "d"}, f"\nen⟦d{END}⟧\n"),
        ({"prompt": [user("Q"), assistant("It is")], "completion": " 4"}, f"\nIt is⟦ 4{END}⟧\n"),
    ],
)
def test_weights_of_turns_and_of_parts(row, ending, learnt):
    assert learnt(row).endswith(ending)


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"text": "abc", "id": 7}, f"a⟦bc{END}⟧"),
        ({"text": f"abc{END}", "label": None}, f"a⟦bc{END}⟧"),
        (chat(assistant("abc")), f"a⟦bc{END}⟧"),
        ({"segments": [{"text": t, "label": t == "b"} for t in "abc"]}, "a⟦b⟧c"),
    ],
)
def test_text_for_no_template(row, shown, learnt):
    assert learnt(row) == shown


@pytest.mark.parametrize(
    ("template", "reply", "ending"),
    [
        (
            "deepseek_r1_distill",
            assistant("<think>So.</think>It is 42."),
            "><think>\n⟦So.</think>It is 42.",
        ),
        ("deepseek_r1_distill", assistant("42", reasoning="So."), "><think>\n⟦So.\n</think>\n\n42"),
        ("deepseek_r1_distill_v2", assistant("<think>So.</think>42"), ">⟦<think>So.</think>42"),
        ("qwen2_5", assistant("42", reasoning_content="So."), "\n⟦<think>\nSo.\n</think>\n\n42"),
        ("qwen3", assistant("<think>a</think>b</think>c"), "\n⟦<think>a</think>b</think>c"),
    ],
)
def test_reasoning_that_a_template_would_cut_is_trained(template, reply, ending, learnt):
    assert ending in learnt(chat(user("Q"), reply), template)


def test_a_thought_in_the_text_keeps_its_weights_where_the_template_wants_a_key(learnt):
    parts = [text_part("<think>\nx", train=False), text_part("y\n</think>\n\nA")]
    shown = learnt(chat(user("Q"), assistant([*parts, text_part("B", train=False)])), "qwen3_8")
    assert shown.endswith(f"assistant\n<think>\nx⟦y\n</think>\n\nA⟧B⟦{END}⟧\n")


def test_a_question_after_the_last_reply_does_not_cost_its_reasoning(learnt):
    assert learnt(chat(*THINKING["messages"], user("And?")), "qwen3") == learnt(THINKING, "qwen3")


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_thinking_2507"])
def test_a_round_whose_reasoning_would_be_forgotten_is_a_row_of_its_own(
    template, folders, tmp_path
):
    messages = [
        *(user("Q1"), assistant("<think>\nT1\n</think>\n\nA1")),
        *(user("Q2"), assistant("A2", reasoning_content="T2", weight=0)),
        *(user("Q3"), assistant("A3", reasoning_content="T3")),
    ]
    data = targets(write_rows(tmp_path / "a", [chat(*messages)]), folders(template))
    oracle = PreTrainedTokenizerFast.from_pretrained(folders(template))
    for row, end in zip(data.rows, (2, 6), strict=True):
        assert row.tokens == oracle.apply_chat_template(messages[:end])["input_ids"]
        asked = oracle.apply_chat_template(messages[: end - 1], add_generation_prompt=True)
        given = len(asked["input_ids"])
        assert row.loss_mask == [0] * given + [1] * (len(row.tokens) - given - 1) + [0]
        assert f"T{end // 2}" in oracle.decode(row.tokens[given:])
    assert [each.place[-12:] for each in data.examples] == ["a:1 (part 1)", "a:1 (part 2)"]


@pytest.mark.parametrize(
    ("template", "first"),
    [("qwen2_5", "<think>T</think>A"), ("qwen3", "<think>\n\n</think>\n\nA"), ("qwen3", "A")],
)
def test_a_chat_that_loses_no_reasoning_stays_whole(template, first, learnt):
    assert (
        learnt(chat(user("Q"), assistant(first), *THINKING["messages"]), template).count("⟦") == 2
    )


@pytest.mark.parametrize(
    "more", [{"enable_thinking": False}, {"chat_template_kwargs": '{"enable_thinking": false}'}]
)
def test_a_row_sets_its_own_template_variables(more, folders, tmp_path):
    path = write_rows(tmp_path / "a", [{"prompt": "Q"} | more, {"prompt": "Q"}])
    oracle = PreTrainedTokenizerFast.from_pretrained(folders("qwen3"))
    assert [row.tokens for row in prompts(path, folders("qwen3")).rows] == [
        oracle.apply_chat_template([user("Q")], add_generation_prompt=True, **own)["input_ids"]
        for own in ({"enable_thinking": False}, {})
    ]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"prompt": "Q", "completion": "A", "label": True}, "qwen3", "rows for KTO"),
        ({"prompt": "Q", "completion": "A", "label": "False"}, "qwen3", "rows for KTO"),
        (chat(user("Q"), assistant("A"), label=False), "qwen3", "rows for KTO"),
        ({"instruction": "Q", "output": "A", "kto_tag": False}, "qwen3", "for KTO"),
        ({"question": "Q", "answer": "A", "images": ["a.png"]}, "qwen3", "no vision tower"),
        (chat(user([{"type": "image"}]), assistant("A")), "qwen3", "no vision tower"),
        (chat(user("Q"), assistant("A", weight=-1)), "qwen3", 'as its "weight"'),
        (chat(user("Q"), assistant("A"), loss_mask=[0, 1]), "qwen3", 'needs their "input_ids"'),
        (chat(SYSTEM, user("Q"), assistant("A"), system="T"), "qwen3", "differs from the system"),
        ({"question": "Q", "answer": "A", "context": {"a": 1}}, "qwen3", "part of the prompt"),
        ({"input_ids": [9, 10, 11], "labels": [10, 11, -100]}, "qwen3", "is not shifted"),
        ({"input_ids": [9, 10], "position_ids": [0, 5]}, "qwen3", "must count up"),
        (chat(user("Q"), assistant("A"), user("Q"), chosen="B"), "qwen3", "--label-key chosen"),
        (chat(user("Q"), assistant("A", reasoning_content={})), "qwen3", 'its "reasoning_content"'),
        (chat(user("Q"), assistant("A"), loss_scale=[0, 1]), "qwen3", 'needs their "input_ids"'),
        (chat(user("Q"), assistant("A"), loss_weight=-1), "qwen3", '"loss_weight" must be'),
        (chat(user("Q") | {"image": "a.png"}, assistant("A")), "qwen3", "images as parts"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 1}, "qwen3", "give its letter"),
        ({"input_ids": [9, 10], "response_mask": [1]}, "qwen3", "has 1 entries"),
        ({"prompt": "Q", "label": "A", "tools": [ADD]}, None, "are not in the prompt"),
        (CALLING, "llama3", "does not write tools"),
        (CALLING | {"tools": None}, "smollm2", "does not write tool calls"),
        (
            calling(assistant("So", tool_calls=[call(a=1)])),
            "llama3_1",
            "drops the text from message 2",
        ),
        (THINKING, "deepseekv3_v5", "thinking switched off"),
    ],
)
def test_what_cannot_be_trained_is_refused(row, template, message, learnt):
    with pytest.raises(InputError, match=f"a:1: .*{message}"):
        learnt(row, template)


def test_the_chosen_reply_is_learnt_when_it_is_named(learnt):
    row = chat(user("Q"), assistant("A"), user("Q"), chosen=assistant("B"), rejected=assistant("C"))
    text = learnt(row, label_key="chosen")
    assert text.count("⟦") == 1 and text.endswith(f"⟦B{END}⟧\n")


@pytest.mark.parametrize("prompt", ["Q", [user("Q")], [SYSTEM, user("Q")]])
def test_a_prompt_that_the_chosen_chat_repeats_is_used_once(prompt, learnt):
    row = {"prompt": prompt, "chosen": [user("Q"), assistant("A")]}
    assert learnt(row, label_key="chosen") == learnt({"prompt": prompt, "label": "A"})


def test_a_rendered_prompt_may_have_its_tools_beside_it(learnt):
    assert learnt({"prompt": "Use add.", "label": "A", "tools": [ADD]}, None) == f"Use add.⟦A{END}⟧"


def test_tools_among_the_options_variables_are_not_passed_over(model_dir):
    with pytest.raises(InputError, match='cannot set "tools"'):
        make_encoder(model_dir, chat_template_kwargs={"tools": [ADD]})


@pytest.mark.parametrize("mask", [{"shift_labels": [-100, 11, -100]}, {"response_mask": [0, 0, 1]}])
def test_other_masks_of_ids(mask, model_dir, tmp_path):
    (row,) = targets(
        write_rows(tmp_path / "a", [{"input_ids": [9, 10, 11]} | mask]), model_dir
    ).rows
    assert row.loss_mask == [0, 0, 1]


def test_a_template_that_cuts_an_arguments_value_is_refused(tmp_path):
    source = published_template("qwen3").replace(
        "arguments | tojson", "arguments | tojson | truncate(40)"
    )
    row = chat(user("Q"), assistant("", tool_calls=[call(a="a long way " * 9 + "to Oslo")]))
    with pytest.raises(InputError, match="drops a tool call's arguments"):
        targets(write_rows(tmp_path / "a", [row]), write_model_files(tmp_path / "m", source))


def test_a_true_or_false_answer_is_still_an_answer(learnt):
    assert learnt({"question": "Q", "label": True}).endswith(f"⟦true{END}⟧\n")


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_reply_goes_on_with_the_turn_that_a_prompt_ends_in(template, folders, tmp_path):
    begun = [user("Q"), assistant("Step 1:")]
    path = write_rows(tmp_path / "a", [{"prompt": begun, "reward_model": {"ground_truth": 12}}])
    (example,) = prompts(path, folders(template)).examples
    oracle = PreTrainedTokenizerFast.from_pretrained(folders(template))
    expected = oracle.apply_chat_template(begun, continue_final_message=True)["input_ids"]
    assert (example.label, example.row.tokens) == (12, expected)


def test_a_row_may_ask_to_continue_its_final_message(folders, tmp_path):
    begun = [user("Q"), assistant("Step 1:")]
    path = write_rows(tmp_path / "a", [chat(*begun, continue_final_message=True)])
    oracle = PreTrainedTokenizerFast.from_pretrained(folders("qwen2_5"))
    expected = oracle.apply_chat_template(begun, continue_final_message=True)["input_ids"]
    assert prompts(path, folders("qwen2_5")).rows[0].tokens == expected


def test_a_stated_answer_outranks_a_chats_last_turn(folders, tmp_path):
    path = write_rows(tmp_path / "a", [chat(user("Q"), assistant("So it is 7."), answer=7)])
    (example,) = prompts(path, folders("qwen3")).examples
    assert (example.prompt, example.label) == ([user("Q")], 7)


def test_a_prompt_gets_one_bos_at_most(tmp_path):
    folder = write_model_files(tmp_path / "model", None)
    tokenizer = byte_tokenizer()
    bos = tokenizer.token_to_id(BOS)
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, bos)])
    tokenizer.save(str(folder / "tokenizer.json"))
    path = write_rows(tmp_path / "a", [{"prompt": p, "label": f"A{END}"} for p in ("Q", BOS + "Q")])
    for read in (prompts, targets):
        assert [row.tokens.count(bos) for row in read(path, folder).rows] == [1, 1]
        assert [row.tokens.count(bos) for row in read(path, folder, add_bos=False).rows] == [0, 1]
    assert [row.tokens.count(END_OF_TURN) for row in targets(path, folder).rows] == [1, 1]


def test_padded_and_labelled_ids_have_the_loss_of_transformers(job, tmp_path):
    rng, rows = random.Random(0), []
    for _ in range(4):
        ids, asked = [rng.randrange(9, 200) for _ in range(rng.randint(5, 12))], rng.randint(1, 4)
        pad = 12 - len(ids)
        row = {"input_ids": ids + [0] * pad, "attention_mask": [1] * len(ids) + [0] * pad}
        rows.append(row | {"labels": [-100] * asked + ids[asked:] + [-100] * pad})
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    expected = AutoModelForCausalLM.from_pretrained(job["model"])(**batch).loss.item()
    job |= {"data": write_rows(tmp_path / "a", rows), "algorithm": "sft", "steps": 1}
    assert inphase.train(**job)[0]["train/loss"] == pytest.approx(expected, abs=1e-5)


def test_a_weight_multiplies_its_tokens_loss(job, tmp_path):
    ids, weights = [9, 20, 30, 40, 50], [1, 0, 0.5, 2, 1]
    (logprobs,) = inphase.load(job["model"]).logprobs([ids])
    expected = -sum(w * logprob for w, logprob in zip(weights[1:], logprobs, strict=True)) / 3
    rows = write_rows(tmp_path / "a", [{"input_ids": ids, "loss_weights": weights}])
    job |= {"data": rows, "algorithm": "sft", "steps": 1, "batch_size": 1}
    assert inphase.train(**job)[0]["train/loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "packing",
    [
        {"seq_lengths": [3, 2, 1], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"position_ids": [0, 1, 2, 0, 1, 0], "attention_mask": [1, 1, 1, 1, 1, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 0]},
    ],
)
def test_packed_sequences_become_rows_of_their_own(packing, model_dir, tmp_path):
    row = {"input_ids": [9, 10, 11, 12, 13, 0], "completion_mask": [0, 0, 1, 0, 1, 0], **packing}
    rows = targets(write_rows(tmp_path / "a", [row]), model_dir).rows
    assert [(each.tokens, each.loss_mask) for each in rows] == [
        ([9, 10, 11], [0, 0, 1]),
        ([12, 13], [0, 1]),
    ]


def test_ids_to_be_answered_lose_their_padding_and_may_hold_no_reply(model_dir, tmp_path):
    row = {"input_ids": [0, 9, 10], "attention_mask": [0, 1, 1]}
    assert prompts(write_rows(tmp_path / "a", [row]), model_dir).rows[0].tokens == [9, 10]
    with pytest.raises(InputError, match="marks a reply"):
        prompts(write_rows(tmp_path / "a", [row | {"labels": [-100, -100, 10]}]), model_dir)


@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "deepseek_r1_distill"]
)
def test_random_chats_train_their_chosen_words_and_no_other(template, folders, tmp_path):
    """Each word is unique, and says whether it is to be trained."""
    rng, numbers = random.Random(template), itertools.count()

    def words(is_trained):
        return (
            f"{'YES' if is_trained else 'NO'}{next(numbers)}{rng.choice(['.', 'é', '😀', '<b>'])}"
        )

    def marks(text, kind="YES|NO"):
        return sorted(re.findall(rf"(?:{kind})\d+", text))

    for _ in range(20):
        messages, rounds = [], rng.randint(1, 3)
        for left in reversed(range(rounds)):
            on = not left or rng.random() < 0.6
            reply = assistant(words(on), **{} if on else rng.choice(OFF))
            if on and rng.random() < 0.3:
                reply["content"] = [
                    text_part(words(x) + "\n", train=x) for x in (True, False, True)
                ]
            if rng.random() < 0.6:
                reply[rng.choice(["reasoning", "reasoning_content", "thinking"])] = words(on)
            messages += [user(words(False)), reply]
        rows = targets(write_rows(tmp_path / "a", [chat(*messages)]), folders(template)).rows
        trained = [token for row in rows for token in itertools.compress(row.tokens, row.loss_mask)]
        said = json.dumps([each["content"] for each in messages])
        assert marks(byte_tokenizer().decode(trained)) == marks(json.dumps(messages), "YES")
        assert set(marks(said)) <= set(marks(byte_tokenizer().decode(rows[-1].tokens)))


def test_escape_codes_in_a_fields_name_stay_text(model_dir, tmp_path, capsys):
    name = "a\x1b[2J\nb"
    targets(write_rows(tmp_path / "a", [{"prompt": "Q", "label": 1, name: 1}]), model_dir)
    assert capsys.readouterr().err.endswith("not used: a\\x1b[2J\\nb\n")
    with pytest.raises(InputError) as caught:
        targets(write_rows(tmp_path / "a", [{name: 1}]), model_dir)
    assert str(caught.value).isprintable()
