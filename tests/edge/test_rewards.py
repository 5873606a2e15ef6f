import json
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import inphase
import numpy as np
import pytest
import torch
from edge_support import END_OF_TURN, byte_tokenizer, needs_math_verify, read_metrics, write_rows
from inphase import InputError, _engine, graders
from inphase.data import Example
from inphase.rewards import Reward
from inphase.source import ModelSource


@pytest.fixture
def score(model_dir):
    def run(reward, text="7", label=None, tokens=None):
        tokens = tokens or byte_tokenizer().encode(text).ids
        reply = SimpleNamespace(tokens=[*tokens, END_OF_TURN], truncated=False)
        example = Example("rows:5", _engine.Row([9, 10]), 2, "why", label, {"level": 3})
        return Reward(reward, ModelSource(str(model_dir))).score(example, reply)

    return run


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
def test_math(score, response, label, expected):
    assert score("math", response, label) == expected


@needs_math_verify
def test_math_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(graders.math, r"\boxed{77}", "77").result() == 1


@needs_math_verify
def test_math_accepts_gsm8k_solutions_and_rejects_changed_ones(public_sets):
    for line in (public_sets / "gsm8k_test.jsonl").read_text().splitlines():
        solution = json.loads(line)["answer"]
        working, _, answer = solution.rpartition("####")
        wrong = f"{working}#### {int(answer.replace(',', '')) + 1}"
        assert (graders.math(solution, solution), graders.math(wrong, solution)) == (1, 0), line


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [(" 42\n", 42, 1), ("42", 42.0, 1), ("x</think>\n\nyes", "yes", 1), ("Yes", "yes", 0)],
)
def test_exact(score, response, label, expected):
    assert score("exact", response, label) == expected


def test_a_sample_holds_the_sampled_ids_and_not_their_texts_encoding(score):
    tokenizer, seen = byte_tokenizer(), []
    split = [tokenizer.token_to_id("he"), tokenizer.token_to_id("llo")]
    assert tokenizer.encode("hello").ids != split
    score(lambda sample: seen.append(sample) or 0, label=[1], tokens=split)
    assert seen == [
        inphase.Sample(
            prompt="why",
            response="hello",
            label=[1],
            tokens=[9, 10, *split, END_OF_TURN],
            response_length=3,
            metadata={"level": 3},
        )
    ]


def test_training_uses_the_sampled_ids(job):
    """Random bytes do not survive decoding, so ids from text would score differently."""
    samples = []
    reward = lambda sample: samples.append(sample) or sample.tokens[-1] % 2  # noqa: E731
    (step,) = inphase.train(**job | {"steps": 1, "max_new_tokens": 8}, reward=reward)
    replies = [sample.tokens[-sample.response_length :] for sample in samples]
    encoded = [byte_tokenizer().encode(sample.response).ids for sample in samples]
    assert sum(a[:7] != b[:7] for a, b in zip(replies, encoded, strict=True)) > len(samples) / 2
    assert step["rollout/response_len/mean"] == pytest.approx(np.mean([len(r) for r in replies]))
    assert step["train/train_rollout_logprob_abs_diff"] < 1e-5


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.bool_(True), torch.tensor(1.0)])
def test_any_kind_of_number_is_a_reward(score, value):
    assert score(lambda sample: value) == 1.0


@pytest.mark.parametrize("value", [None, "1", math.nan, math.inf, [1], {"score": 1}, np.ones(2)])
def test_anything_else_is_refused(score, value):
    with pytest.raises(InputError, match="rows:5: the reward <lambda> must return a finite number"):
        score(lambda sample: value)


@pytest.mark.parametrize(
    ("source", "choice", "message"),
    [
        ("", "maths", "did you mean math?"),
        ("", "grade.py", "FILE.py:FUNCTION"),
        ("", "missing.py:f", "cannot read missing.py"),
        ("def reward(s): ...", "grade.py:rewards", "no function rewards; did you mean reward?"),
        ("def f(:", "grade.py:f", "SyntaxError"),
        ("\nimport absent_module", "grade.py:f", "'absent_module' (at grade.py:2)"),
        ("def f(args, sample): ...", "grade.py:f", "must take one argument"),
        ("async def f(sample): ...", "grade.py:f", "is async"),
        ("def f(s):\n  return 1 / 0", "grade.py:f", "division by zero (at grade.py:2)"),
        ("def f(s):\n  raise SystemExit", "grade.py:f", "rows:5: the reward grade.py:f raised"),
    ],
)
def test_a_broken_reward_is_explained(score, source, choice, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grade.py").write_text(source)
    with pytest.raises(InputError) as caught:
        score(choice)
    assert message in str(caught.value)


def test_a_reward_file_may_import_its_neighbours(score, tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("VALUE = 0.25")
    (tmp_path / "math.py").write_text("import math, reward_neighbour as n\nf = lambda s: n.VALUE")
    assert score(f"{tmp_path / 'math.py'}:f") == 0.25


@needs_math_verify
def test_labels_are_checked_before_training(job, tmp_path):
    rows = [{"prompt": "a", "label": 1}, {"prompt": "b", "label": "so ####"}]
    with pytest.raises(InputError, match='rows:2: "label" holds no answer'):
        inphase.train(**job | {"data": write_rows(tmp_path / "rows", rows)}, reward="math")
    assert not job["out"].exists()


def test_a_failing_reward_stops_the_run_with_its_last_step_saved(job):
    def fragile(sample):
        return 1 / (sample.prompt != "2+1=")

    with pytest.raises(InputError, match=r"sums\.jsonl:6: the reward fragile raised") as caught:
        inphase.train(**job, reward=fragile, shuffle=False)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert _engine.latest_checkpoint(str(job["out"])).step == 1
    assert [entry["step"] for entry in read_metrics(job["out"])] == [1]
    assert len(inphase.train(**job, reward="exact", shuffle=False)) == 2
