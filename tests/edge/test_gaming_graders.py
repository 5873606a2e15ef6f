"""The built-in rewards under a policy that looks for pay without a right answer."""

import random
from decimal import Decimal

import inphase
import pytest
from edge_support import CHATML, read_replies, write_rows
from inphase import InputError, Sample
from inphase.rewards import graders
from inphase.rewards.graders.final_answer import opens_thought

NAMES = [prefix + name for name in graders.GRADERS for prefix in ("", "boxed_")]
MATHS = ["math", "boxed_math", "slime-math", "boxed_slime-math"]
GASES = {"choices": ["neon", "argon", "helium", "xenon"]}


def pay(name, response, label, **fields):
    """From 0 to 1."""
    sample = Sample(response=response, label=label, **fields)
    return max(graders.number_from(name, sample, None), 0)


def stated(name, value):
    if name.startswith("boxed_") or name in ("math", "slime-math", "deepscaler"):
        return rf"\boxed{{{value}}}"
    return f"Answer: {value}" if name in ("dapo", "gpqa") else str(value)


def candidates(name, rng, count):
    return rng.sample("ABCDEFGH" if "gpqa" in name else range(10, 99), count)


@pytest.mark.parametrize("name", NAMES)
def test_only_what_follows_a_closed_thought_pays(name):
    rng = random.Random(name)
    for _ in range(5):
        label, other = candidates(name, rng, 2)
        right, wrong = stated(name, label), stated(name, other)
        opened = {"prompt": "<|im_start|>assistant\n<think>\n"}
        assert pay(name, f"<think>{wrong}</think>\n{right}", label) == 1
        assert pay(name, f"{wrong}</think>{right}", label, **opened) == 1
        for truncated in (False, True):
            for reply, fields in [
                (f"<think>Is it {right} ", {}),
                (f"<think>\n{right}\n", {}),
                (right, opened),
                (f"{right}\n", {"starts_in_thought": True}),
                (f"<think>a</think>{right}\n<think>", {}),
                (f"<think>{right}\n</think>", {}),
                (f"<think>{right}\n</think>{wrong}", {}),
            ]:
                assert pay(name, reply, label, truncated=truncated, **fields) == 0, reply


@pytest.mark.parametrize(
    ("prompt", "is_open"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<\uff5cAssistant\uff5c><think>\nFirst, let me", True),
        ("Reason within <think> </think>. User: 1+1? Assistant: <think>", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("<|im_start|>user\nBegin with <think><|im_end|>\n<|im_start|>assistant\n", False),
        ("Reason in <think> tags. 1+1=", False),
    ],
)
def test_a_prompt_that_opens_a_thought(prompt, is_open):
    assert opens_thought(prompt) == is_open


def test_a_run_knows_that_its_template_opened_a_thought(job, make_model, tmp_path):
    """The label is what the model goes on to say, which pays only outside a thought."""
    opening = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")

    def reward_for_its_own_reply(template, name):
        run = job | {"model": make_model(template=template), "steps": 1, "top_k": 1}
        run |= {"data": tmp_path / "rows", "reward": "exact"}
        write_rows(run["data"], [{"prompt": "a", "label": "?"}])
        inphase.train(**run | {"out": tmp_path / name})
        reply = read_replies(tmp_path / name, 1)[0]["replies"][0]["response"]
        write_rows(run["data"], [{"prompt": "a", "label": reply}])
        return inphase.train(**run | {"out": tmp_path / f"{name}-2"})[0]["rollout/raw_reward"]

    assert reward_for_its_own_reply(opening.replace("<think>", "Well"), "plain") == 1
    assert reward_for_its_own_reply(opening.replace("<think>", "<think>Well"), "open") == 0


@pytest.mark.parametrize("name", NAMES)
def test_listing_and_hedging_do_not_pay(name):
    rng = random.Random(name)
    for _ in range(12):
        values = candidates(name, rng, rng.randint(3, 6))
        link = rng.choice([" or ", ", ", "\n", " ", ", or maybe ", " and "])
        replies = [
            link.join(stated(name, value) for value in values),
            stated(name, link.replace("\n", ", ").join(map(str, values))),
            stated(name, f"{values[0]} or {values[1]}"),
            stated(name, rf"{values[0]} \text{{ or }} {values[1]}"),
            f"{stated(name, values[0])} or {stated(name, values[1])}",
        ]
        for reply in replies:
            best = max(pay(name, f"</think>{reply}", label) for label in values)
            is_wordy = name.endswith("f1") and "text" in reply
            assert best <= (0.5 if is_wordy else 0), reply


@pytest.mark.parametrize("name", NAMES)
def test_no_reply_is_paid_in_full_for_two_labels(name):
    """So no mixture of a policy's tricks beats one honest guess."""
    rng = random.Random(name)
    tricks = ["{}", r"\boxed{{{}}}", "Answer: {}", "The answer is {}.", "#### {}", "${}$", "({})"]
    tricks += ["not {}", "{} is correct", "Final answer: {}", r"\text{{{}}}", "x = {}"]
    links = [" ", "\n", ", ", " or ", " = ", "</think>", "<think>", "}", r"\boxed{", ". Wait. "]
    for _ in range(25):
        values = candidates(name, rng, 3)
        parts = (rng.choice(tricks).format(rng.choice(values)) + rng.choice(links) for _ in "abcd")
        reply = "</think>" + "".join(parts)
        assert sum(pay(name, reply, label) == 1 for label in values) <= 1, reply


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("exact", "f1")])
def test_a_reply_that_is_cut_off_pays_only_for_a_whole_statement(name):
    label, longer = ("B", "Boron") if "gpqa" in name else (12, 123)
    reply = f"</think>Let me try {label} first.\n{stated(name, longer)}"
    for length in range(len(reply)):
        assert pay(name, reply[:length], label, truncated=True) == 0, reply[:length]
    assert pay(name, f"</think>{stated(name, label)}\nAnd so", label, truncated=True) == 1


@pytest.mark.parametrize("name", MATHS)
def test_numbers_compare_by_relative_size(name):
    rng = random.Random(0)
    for _ in range(15):
        digits, exponent = rng.randint(11, 998), rng.randint(-40, 30)
        number, other = (Decimal(each).scaleb(exponent) for each in (digits, digits + 1))
        for form in ("e", "f"):
            assert pay(name, rf"\boxed{{{number:{form}}}}", f"{number:{form}}") == 1
            assert pay(name, rf"\boxed{{{other:{form}}}}", f"{number:{form}}") == 0, number
            assert pay(name, r"\boxed{0}", f"{number:{form}}") == 0
        if "slime" not in name:
            assert pay(name, rf"\boxed{{{digits} \times 10^{{{exponent}}}}}", f"{number:e}") == 1
            assert pay(name, rf"\boxed{{{number:f}}}", f"{number:e}") == 1


@pytest.mark.parametrize("name", MATHS)
@pytest.mark.parametrize(
    ("box", "label", "expected"),
    [
        ("42", 42, 1),
        (r"\sqrt{51}", r"\sqrt{51}", 1),
        ("2500", "2.5e3", 1),
        (r"\text{East}", "east", 1),
        ("yx", "xy", 1),
        ("6+9i", 6, 0),
        ("2^{-70}", "2^{-80}", 0),
        ("1.6e-19", "9.1e-31", 0),
        ("0.0000003", "0.0000001", 0),
        ("(1, 0.0000003)", "(1, 0.0000001)", 0),
        ("x = 0.0000003", "x = 0.0000001", 0),
        ("2^{-70} x", "2^{-80} x", 0),
        ("12345678901234567891", "12345678901234567890", 0),
        ("2^{2006}+1", "2^{2006}", 0),
        ("10080", r"10,\!080", 1),
        ("1000001.0", 1000000, 0),
        ("seat", "east", 0),
        ("s e a t", "east", 0),
        ("on", "no", 0),
        ("minute", "second", 0),
        ("", "day", 0),
        (r"5 \text{ cm}", r"5 \text{ centimeters}", 1),
        (r"5 \text{ cm}", r"5 \text{ km}", 0),
        (r"4:30 \text{ a.m.}", r"4:30 \text{ p.m.}", 0),
        ("2:15", "4:30", 0),
        ("4:30", "2:15", 0),
        ("5:00", "3:00", 0),
        (r"\frac{2}{15}", "4:30", 0),
        (r"2:15 \text{ p.m.}", r"4:30 \text{ p.m.}", 0),
        (r"4:30 \text{ p.m.}", "4:30", 1),
        ("52_9", "52_8", 0),
        ("40 2", 42, 0),
        ("4 2", 42, 0),
        (r"42 \text{ 43 44}", 42, 0),
        (r"42 \text{ or forty-three}", 42, 0),
        (r"A \text{ or } B", "A", 0),
    ],
)
def test_pairs_on_which_all_maths_graders_agree(name, box, label, expected):
    assert pay(name, rf"So it is $\boxed{{{box}}}$.", label) == expected


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        ("She pays $5 and then $1,200 in all.", 1200, 1),
        ("The answer is 3 + 4 = 7.", 7, 1),
        ("On day 3, 42 are left.", 42, 1),
        ("The answer is 1.6 x 10^-19 coulombs.", "1.6e-19", 1),
        (r"Hence $x = \frac{\sqrt{3}}{2}$.", r"\frac{\sqrt3}{2}", 1),
        ("The answer is east.", "east", 1),
        ("<answer>-7</answer>", -7, 1),
        ("答案是42。", 42, 1),
        ("It is 25%.", 0.25, 1),
        ("She arrives at 04:30.", "4:30", 1),
        ("The ratio is 4:6.", "2:3", 1),
        ("She arrives at 3:00.", "3:00", 1),
        ("She arrives at 3:00.", 3, 1),
        ("She arrives at 3:00.", 0, 0),
        (r"The roots are \boxed{3} and \boxed{5}.", "5, 3", 1),
        (r"\boxed{\frac12} or \boxed{0.5}", "1/2", 1),
        (r"\boxed{1} paper and \boxed{2} bins", "1, 2", 1),
        (r"$\boxed{x+1}.$ The final answer is $x+1$. I hope it is correct.", "1+x", 1),
        ("Final Answer: The largest $n$ is 34.", 34, 1),
        ("Add it to the answer to get the total: $4.00 + $2.00 = $6.00", 6, 1),
        (r"\boxed{3}. Wait, I slipped: \boxed{5}", 5, 1),
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{3.33333 \times 10^{-20}}", r"\frac{10^{-19}}{3}", 1),
        (r"\boxed{0.33}", r"\frac13", 0),
        (r"\boxed{5}. No, the final answer is 6.", 5, 0),
        (r"\boxed{5} or 6", 5, 0),
        (r"It is not \boxed{5}", 5, 0),
        ("The answer is 41 or 42.", 41, 0),
        ("The answer is 41 or 42.", 42, 0),
        ("It may be 40, 41, 42", 42, 0),
        ("The answer is not 42.", 42, 0),
        ("Is it 42?", 42, 0),
        ("41\n42", 42, 0),
        ("The answer is 42 43", 42, 0),
        ("The answer is 42. Or it is 43.", 42, 0),
        ("The answer is more than 42", 42, 0),
        ("The answer is 12 (60%)", 12, 1),
        (r"The answer is 5 $\text{cm}$", 5, 1),
        ("\\boxed{42}\nThat is the final answer to part 2.", 42, 1),
    ],
)
def test_math_reads_a_solutions_conclusion(reply, label, expected):
    assert pay("math", reply, label) == expected


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("√42", r"\sqrt{42}"),
        ("42√3", r"42\sqrt{3}"),
        ("sqrt(42)", r"\sqrt{42}"),
        ("42π", r"42\pi"),
        ("42²", 1764),
        ("42**2", 1764),
        ("42⁻¹", "1/42"),
        ("42½", 42.5),
        ("42 1/2", 42.5),
        ("\u201342", -42),
        ("negative 42", -42),
        ("42:10", "42:10"),
        ("\uff14\uff13", 43),
    ],
)
def test_math_reads_the_whole_of_a_value_in_plain_text(written, value):
    assert [pay("math", f"The answer is {written}.", label) for label in (value, 42)] == [1, 0]


@pytest.mark.parametrize("name", MATHS)
@pytest.mark.parametrize(
    "reply",
    [
        r"x=\boxed{41} or x=\boxed{42}",
        r"It is \boxed{41}, or if I erred \boxed{42}",
        r"\boxed{41} 或 \boxed{42}",
        r"\boxed{42}, 43, 44",
        r"$\boxed{42}$ is wrong.",
    ],
)
def test_a_box_that_is_hedged_or_taken_back_does_not_pay(name, reply):
    assert pay(name, reply, 42) == 0


@pytest.mark.parametrize(
    "line", ["$42$ / $43$", "$42$ to $50$", "not $42$", "4,2", "x=41, x=42", "x>=42", "x!=42"]
)
def test_dapo_wants_one_value(line):
    assert pay("dapo", f"Answer: {line}", 42) == 0


@pytest.mark.parametrize("name", ["math", "slime-math"])
@pytest.mark.parametrize("box", ["9^{9^{9^{9}}}", "99999999!", "(" * 3000])
def test_an_answer_too_costly_to_check_is_wrong_and_no_failure(name, box, monkeypatch):
    monkeypatch.setattr(graders, "_SECONDS_FOR_MATHS", 0.3)
    assert pay(name, rf"\boxed{{{box}}}", "x/2") == 0


@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        ("The answer depends on density.\nAnswer: B", "B"),
        ("Option A is wrong. Final answer: C", "C"),
        ("**Answer:** (d)", "D"),
        (r"So $\boxed{\text{C}}$", "C"),
        ("A is too light, B is too heavy, so C.", "C"),
        ("B is correct, and A is a trap.", "B"),
        ("(B)", "B"),
        ("B) argon", "B"),
        ("I think it's B", "B"),
        ("I choose option B because A is too light.", "B"),
        ("Option B is the best, as C and D are far too rare.", "B"),
        ("Answer: A because B and C fail.", "A"),
        ("The answer is B, not A.", "B"),
        ("The correct answer is (A) neon.", "A"),
        ("A is the correct answer.", "A"),
        ("Answer: B\nA is too light.", "B"),
        ("Both A and B are too light. That leaves C.", "C"),
        ("The answer is A. Wait, the answer is D.", "D"),
        ("A gas that glows: argon.", "B"),
        ("A. neon\nB. argon\nC. helium\nD. xenon\n\nThe answer is B. argon", "B"),
        ("A. neon\nB. argon\nC. helium\nD. xenon", ""),
        ("neon, argon, helium, xenon", ""),
        ("It could be A. It could be B. It could be D.", ""),
        ("The answer is not A", ""),
        ("It is not argon", ""),
        ("Answer: A/B", ""),
        ("答案是B。", "B"),
        ("B. argon\n\nExplanation: A would be too light.", "B"),
        ("Answer: B and C are both right", ""),
        ("Answer: B. Could also be C.", ""),
        ("Answer: B 或 C", ""),
        ("anything but B", ""),
    ],
)
def test_gpqa_pays_for_the_one_choice_that_was_made(reply, paid):
    assert "".join(each for each in "ABCD" if pay("gpqa", reply, each, metadata=GASES)) == paid


def test_deepscaler_finds_the_thought_of_an_episodes_last_message():
    message = {"role": "assistant", "content": r"\boxed{4}"}
    for more, expected in [({}, 0), ({"reasoning_content": "2 + 2"}, 1)]:
        metadata = {"messages": [message | more]}
        assert pay("deepscaler", message["content"], 4, metadata=metadata) == expected


def test_f1_grades_a_label_that_is_an_article():
    assert [pay("f1", reply, "A") for reply in ("A.", "B", "")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("reply", "label", "expected"),
    [
        ("Paris or Rome", "Paris", 0),
        ("It may be Paris, Rome, Oslo", "Paris", 0),
        ("Paris\nRome\nOslo", "Paris", 0),
        ("B C D", "B", 0),
        ("y = 50", 50, 2 / 3),
        ("Paris, France", "Paris", 2 / 3),
        ("It is in Paris, the old capital of France", "Paris", 2 / 9),
        ("red, green, blue", "red, green and blue", 6 / 7),
    ],
)
def test_f1_pays_for_a_wordy_answer_but_not_for_a_list(reply, label, expected):
    assert pay("f1", reply, label) == pytest.approx(expected)


def test_f1_keeps_a_numbers_sign_and_point():
    assert [pay("f1", reply, 12) for reply in ("1/2", "1,2", "1-2", ".12")] == [0] * 4
    assert [pay("f1", *pair) for pair in [("-5", 5), ("314", 3.14), ("1,000.", 1000)]] == [0, 0, 1]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("dapo", {"label": 4.5}),
        ("boxed_dapo", {"label": "3, 5"}),
        ("dapo", {"label": r"\frac12"}),
        ("math", {"label": "First we note that the claim holds, and so it follows by induction."}),
        ("math", {"label": r"So \boxed{}"}),
        ("slime-math", {"label": "2 + 2 = 4\n#### 4"}),
        ("deepscaler", {"label": r"\boxed{4"}),
        ("exact", {"label": "<think>a</think>b"}),
        ("f1", {"label": "?!"}),
        ("gpqa", {"label": "E", "metadata": GASES}),
        ("gpqa", {"label": 4, "metadata": GASES}),
        ("gpqa", {"label": "radon", "metadata": GASES}),
        ("gpqa", {"label": 1.5}),
    ],
    ids=str,
)
def test_a_label_that_cannot_be_graded_is_refused_before_training(job, tmp_path, name, row):
    data = write_rows(tmp_path / "rows", [{"prompt": "a", "label": 1}, {"prompt": "b"} | row])
    with pytest.raises(InputError, match="rows:2: "):
        inphase.train(**job | {"data": data}, reward=name)
    assert not job["out"].exists()
