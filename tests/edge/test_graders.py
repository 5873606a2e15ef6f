import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from edge_support import needs_math_verify
from inphase import InputError, Sample
from inphase.rewards import graders


def score(name, response, label, **metadata):
    return graders.grade(name, Sample(response=response, label=label, metadata=metadata))


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (r"So it is \boxed{1234}.", "12 * 3 = 36\n#### 1,234", 1),
        (r"So it is \boxed{36}.", "12 * 3 = 36\n#### 1,234", 0),
        ("It costs $5, so $3 more.\n#### 1,234", 1234, 1),
        ("#### 1. Add\nThe answer is 18.", 18.0, 1),
        (r"\boxed{0.5}", r"\frac{1}{2}", 1),
        (r"\boxed{2\sqrt{2}}", r"$\sqrt{8}$", 1),
        (r"\boxed{-3}", r"Hence \boxed{-3}.", 1),
        (r"\boxed{3}", -3, 0),
        (r"\boxed{18}", "$18", 1),
        (r"\boxed{4}</think>I do not know.", 4, 0),
        ("", 0, 0),
    ],
)
@needs_math_verify
def test_math(response, label, expected):
    assert score("math", response, label) == expected


@needs_math_verify
def test_math_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(score, "math", r"\boxed{77}", "77").result() == 1


@needs_math_verify
def test_math_accepts_gsm8k_solutions_and_rejects_changed_ones(public_sets):
    for line in (public_sets / "gsm8k_test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        working, _, answer = solution.rpartition("####")
        wrong = f"{working}#### {int(answer.replace(',', '')) + 1}"
        assert [score("math", reply, solution) for reply in (solution, wrong)] == [1, 0], line


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [(" 42\n", 42, 1), ("42", 42.0, 1), ("x</think>\n\nyes", "yes", 1), ("Yes", "yes", 0)],
)
def test_exact(response, label, expected):
    assert score("exact", response, label) == expected


def test_only_gpt_oss_s_final_channel_answers():
    thought = r"<|channel|>analysis<|message|>\boxed{4}"
    final = "<|end|><|start|>assistant<|channel|>final<|message|>"
    assert score("exact", f"{thought}{final}5", 5) == 1
    replies = thought, f"{thought}{final}unsure", rf"{thought}{final}\boxed{{4}}"
    assert [score("deepscaler", reply, 4) for reply in replies] == [0, 0, 1]


@pytest.mark.parametrize(
    ("boxed", "label", "expected"),
    [
        ("1,000", "1000", 1),
        ("2.0", 2, 1),
        (r"\dfrac{1}{2}", "1/2", 1),
        (r"\frac12", r"so \boxed{\frac{1}{2}}", 1),
        ("x = 5", "5", 1),
        (r"90^\circ", "90", 1),
        (r"5 \text{ cm}", "5", 1),
        (r"\$18", "18", 1),
        (r"50\%", "50", 1),
        (r"\left(1, x+1\right)", "(1,1+x)", 1),
        (r"2\sqrt{2}", r"\sqrt{2}+\sqrt{2}", 1),
        ("[1,2)", "(1,2)", 0),
        (r"\frac{2}{4}", r"\frac{1}{2}", 0),
        ("2+3", "5", 0),
        ("6", "5", 0),
        ("9^9^9^9", "x", 0),
        ("", "0", 0),
    ],
)
def test_slimes_math(boxed, label, expected):
    assert score("slime-math", rf"First \boxed{{0}}, then \boxed{{{boxed}}}.", label) == expected


def test_slimes_math_wants_a_closed_box():
    assert [score("slime-math", text, 5) for text in ("5", r"\boxed{5", r"\boxed 5")] == [0, 0, 0]


def test_a_box_is_never_run_as_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert score("slime-math", r"\boxed{open('x','w')}", "y") == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        (r"\boxed{3}</think>\boxed{4}", 4, 1),
        (r"\boxed{4}</think>unsure", 4, 0),
        (r"###Response \boxed{4}", ["5", "4"], 1),
        (r"\boxed{4}", 4, 0),
    ],
)
def test_deepscaler(response, label, expected):
    assert score("deepscaler", response, label) == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Answer: 7\nAnswer: $1,234$", {"score": 1, "acc": True, "pred": "1234"}),
        (r"answer: \boxed{1234} dollars", {"score": 1, "acc": True, "pred": "1234"}),
        ("Answer: 12", {"score": -1, "acc": False, "pred": "12"}),
        ("Answer: 1234\n" + "." * 300, {"score": -1, "acc": False, "pred": "[INVALID]"}),
    ],
)
def test_dapo(response, expected):
    assert score("dapo", response, "1234.0") == expected


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("The Eiffel tower!", "eiffel Tower", 1),
        ("a tall tower", "tower of Pisa", 0.4),
        ("yes indeed", "yes", 0),
        ("", "", 0),
    ],
)
def test_f1(response, label, expected):
    assert score("f1", response, label) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "label", "metadata", "expected"),
    [
        ("The answer is A.</think>The answer is B.", "B", {}, 1),
        ("Not A, rather C", "A", {}, 0),
        ("So: D", None, {"correct_letter": "d"}, 1),
        ("B", "argon", {"choices": ["neon", "argon"]}, 1),
        ("B", 1, {"choices": {"B": "argon", "A": "neon"}}, 1),
        ("it must be argon", "B", {"choices": ["neon", "argon"]}, 1),
        ("it must be neon", "B", {"choices": ["neon", "argon"]}, 0),
    ],
)
def test_gpqa(response, label, metadata, expected):
    assert score("gpqa", response, label, **metadata) == expected


def test_a_prefix_grades_only_the_box():
    assert score("boxed_f1", r"Surely it is \boxed{red fox}", "red fox") == 1


def test_a_row_may_choose_among_slimes_graders():
    assert score("deepscaler", "red fox", "red", rm_type="f1") == pytest.approx(2 / 3)
    assert score("f1", r"\boxed{\frac{2}{4}}", "1/2", rm_type="math") == 0
    with pytest.raises(InputError, match=r"rm_type is .*nope"):
        score("f1", "", "", rm_type="nope")
