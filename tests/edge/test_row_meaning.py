"""The fields by which other trainers carry text, reasoning, masks and weights are honoured."""

import itertools
import json
import random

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
from inphase.tokenizer import Tokenizer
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


def test_a_question_after_the_last_reply_does_not_cost_its_reasoning(learnt):
    assert learnt(chat(*THINKING["messages"], user("And?")), "qwen3") == learnt(THINKING, "qwen3")


def test_reasoning_of_earlier_rounds_is_counted(learnt, capsys):
    learnt(chat(*THINKING["messages"] * 2), "qwen3")
    assert "reasoning before the last question is not trained" in capsys.readouterr().err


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
        ({"question": "Q", "answer": "A", "images": ["a.png"]}, "qwen3", "images, audio and video"),
        (chat(user([{"type": "image"}]), assistant("A")), "qwen3", "images, audio and video"),
        (chat(user("Q"), assistant("A", weight=-1)), "qwen3", 'as its "weight"'),
        (chat(user("Q"), assistant("A"), loss_mask=[0, 1]), "qwen3", 'needs their "input_ids"'),
        (chat(SYSTEM, user("Q"), assistant("A"), system="T"), "qwen3", "differs from the system"),
        ({"question": "Q", "answer": "A", "context": {"a": 1}}, "qwen3", "part of the prompt"),
        ({"input_ids": [9, 10, 11], "labels": [10, 11, -100]}, "qwen3", "is not shifted"),
        ({"input_ids": [9, 10], "position_ids": [0, 5]}, "qwen3", "must count up"),
        (chat(user("Q"), assistant("A"), user("Q"), chosen="B"), "qwen3", "--label-key chosen"),
        (chat(user("Q"), assistant("A", reasoning_content={})), "qwen3", 'its "reasoning_content"'),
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
def test_random_chats_train_their_chosen_words_and_no_other(template, learnt):
    """Each word is unique, and says whether it is to be trained."""
    rng, numbers = random.Random(template), itertools.count()

    def words(is_trained):
        return (
            f"{'YES' if is_trained else 'NO'}{next(numbers)}{rng.choice(['.', 'é', '😀', '<b>'])}"
        )

    for _ in range(20):
        messages, rounds = [], rng.randint(1, 3)
        for left in reversed(range(rounds)):
            on = not left or rng.random() < 0.6
            reply = assistant(words(on), **{} if on else rng.choice(OFF))
            if on and rng.random() < 0.3:
                reply["content"] = [
                    text_part(words(x) + "\n", train=x) for x in (True, False, True)
                ]
            if not left and rng.random() < 0.6:
                reply[rng.choice(["reasoning", "reasoning_content", "thinking"])] = words(True)
            messages += [user(words(False)), reply]
        shown = learnt(chat(*messages), template)
        trained = "".join(part.partition("⟧")[0] for part in shown.split("⟦")[1:])
        assert "NO" not in trained
        assert trained.count("YES") == shown.count("YES") == json.dumps(messages).count("YES")
        assert shown.count("NO") == json.dumps(messages).count("NO")


@pytest.mark.parametrize("read", [prompts, targets])
def test_a_huge_row_is_left_out_after_a_small_part_is_tokenized(
    read, model_dir, tmp_path, monkeypatch, capsys
):
    sizes, count, encode = [], Tokenizer.count, Tokenizer._encode
    monkeypatch.setattr(Tokenizer, "count", lambda s, t: sizes.extend(map(len, t)) or count(s, t))
    monkeypatch.setattr(
        Tokenizer, "_encode", lambda s, t, *a, **k: sizes.append(len(t)) or encode(s, t, *a, **k)
    )
    rows = [{"prompt": "a word " * 1_500_000, "label": "A"}, {"prompt": "Q", "label": "A"}]
    assert len(read(write_rows(tmp_path / "a", rows), model_dir).rows) == 1
    assert sum(sizes) < 100_000
    assert "left out 1 of 2 rows" in capsys.readouterr().err


def test_a_long_row_that_just_fits_is_kept(model_dir):
    tokenizer = make_encoder(model_dir).source.tokenizer
    text = f"hello{BOS}" * 10_000
    assert not tokenizer.is_far_longer(text, len(tokenizer.encode(text)))


def test_escape_codes_in_a_fields_name_stay_text(model_dir, tmp_path, capsys):
    name = "a\x1b[2J\nb"
    targets(write_rows(tmp_path / "a", [{"prompt": "Q", "label": 1, name: 1}]), model_dir)
    assert capsys.readouterr().err.endswith("not used: a\\x1b[2J\\nb\n")
    with pytest.raises(InputError) as caught:
        targets(write_rows(tmp_path / "a", [{name: 1}]), model_dir)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("flag", ["--data", "--eval-data", "--reward"])
def test_a_repeated_flag_loses_no_value(flag, cli):
    status, _, said = cli("train", flag, "a", f"{flag}=b")
    assert status == 2 and f"error: {flag} is given twice" in said
