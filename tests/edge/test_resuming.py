"""A run that was stopped or killed, and started again, equals one that never was."""

import json
import shutil
import signal
import time

import inphase
import pytest
from edge_support import flags, read_metrics, run_python, snapshot, start_python, write_rows
from inphase import InputError, _engine
from inphase.runs.run_folder import MARKER, claim_folder

STEPS = 150
REWARD = "def low(sample):\n    return sum(t < 128 for t in sample.tokens[-3:])\n"


def low(sample):
    return sum(token < 128 for token in sample.tokens[-3:])


def outcome(out):
    steps = [{k: v for k, v in e.items() if not k.startswith("perf/")} for e in read_metrics(out)]
    return steps, [path.read_bytes() for path in sorted(out.glob("model/*.safetensors"))]


def interrupt(command, out, number, after_lines):
    """Start the command and signal it once it has logged that many steps."""
    metrics = out / "metrics.jsonl"
    with start_python(*command) as process:
        deadline = time.monotonic() + 60
        while not metrics.exists() or metrics.read_text().count("\n") < after_lines:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.002)
        process.send_signal(number)
        return process.communicate(timeout=60)[1], process.returncode


@pytest.mark.parametrize("algorithm", ["sft", "grpo"])
@pytest.mark.slow
def test_signals_change_nothing(algorithm, job, tmp_path):
    (tmp_path / "reward.py").write_text(REWARD)
    job |= {"algorithm": algorithm, "steps": STEPS, "lr_schedule": "cosine", "save_every": 10}
    job |= {"eval_data": job["data"], "eval_every": 4}
    if algorithm == "grpo":
        job |= {"reward": f"{tmp_path / 'reward.py'}:low", "group_size": 2, "kl_loss_coef": 0.01}
    out, command = job["out"], ["-m", "inphase", "train", *flags(**job)]

    for number in (signal.SIGINT, signal.SIGTERM):
        done = len(read_metrics(out)) if out.exists() else 0
        errors, status = interrupt(command, out, number, after_lines=done + 3)
        saved = _engine.latest_checkpoint(str(out)).step
        assert status == 128 + number, errors
        assert f"step {saved} is saved" in errors
        assert "Traceback" not in errors
        assert len(read_metrics(out)) == saved < STEPS
    assert interrupt(command, out, signal.SIGKILL, saved + 13)[1] == -signal.SIGKILL
    assert not (out / "model").exists()
    assert run_python(*command).returncode == 0

    inphase.train(**job | {"out": tmp_path / "unbroken"})
    steps, weights = outcome(out)
    assert weights
    assert [entry["step"] for entry in steps] == list(range(1, STEPS + 1))
    assert (steps, weights) == outcome(tmp_path / "unbroken")


def test_an_evaluation_cut_short_is_made_up(job, tmp_path):
    rows = [{"prompt": "held out", "label": "x"}]
    job |= {"steps": 4, "eval_data": write_rows(tmp_path / "held.jsonl", rows), "eval_every": 2}
    evaluations = []

    def impatient(sample):
        evaluations.extend([sample] if sample.label == "x" else [])
        if len(evaluations) == 2:
            signal.raise_signal(signal.SIGINT)
        return low(sample)

    handler = signal.getsignal(signal.SIGINT)  # a shell starts background jobs with it ignored
    with pytest.raises(KeyboardInterrupt):
        inphase.train(**job, reward=impatient)
    assert ["eval/held" in entry for entry in read_metrics(job["out"])] == [False, False]
    assert signal.getsignal(signal.SIGINT) is handler
    inphase.train(**job, reward=low)
    inphase.train(**job | {"out": tmp_path / "unbroken"}, reward=low)
    assert outcome(job["out"]) == outcome(tmp_path / "unbroken")


def test_a_second_ctrl_c_breaks_out_of_a_hanging_reward(job):
    def hanging(sample):
        if sample.prompt == "2+1=":
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            time.sleep(600)
        return low(sample)

    with pytest.raises(KeyboardInterrupt):
        inphase.train(**job, reward=hanging, shuffle=False)
    assert _engine.latest_checkpoint(str(job["out"])).step == 1


@pytest.mark.parametrize("how", [{"algorithm": "sft"}, {"reward": low}], ids=["sft", "grpo"])
def test_a_longer_run_carries_on(how, job, tmp_path):
    job |= how
    inphase.train(**job)
    with open(job["out"] / "metrics.jsonl", "a") as file:
        file.write('{"step": 3, "train/loss": 0}\n{"step": 4, "tra')
    longer = job | {"steps": None, "epochs": 2}
    assert len(inphase.train(**longer)) == 6
    assert len(inphase.train(**longer)) == 6
    inphase.train(**longer | {"out": tmp_path / "unbroken"})
    assert outcome(job["out"]) == outcome(tmp_path / "unbroken")


def test_moved_inputs_and_a_new_rate_resume(job, tmp_path, capsys):
    inphase.train(**job, algorithm="sft")
    model = shutil.copytree(job["model"], tmp_path / "moved")
    data = tmp_path / "resaved.jsonl"
    data.write_bytes(job["data"].read_bytes().replace(b"\n", b"\r\n"))
    inphase.train(**job | {"model": model, "data": data, "steps": 3, "lr": 0.5}, algorithm="sft")
    errors = capsys.readouterr().err
    assert "resuming after step 2" in errors
    assert "--lr was 0.001 and is now 0.5" in errors


def test_another_job_is_refused_and_the_run_untouched(job, make_model, tmp_path):
    job |= {"algorithm": "sft"}
    inphase.train(**job)
    before = snapshot(job["out"])
    (tmp_path / "edited").write_text(job["data"].read_text().replace("4+1", "1+4"))
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.content }};{% endfor %}")
    for change, message in [
        ({"model": make_model(seed=1)}, "the model was .* and is now"),
        ({"data": tmp_path / "edited"}, r"the data was 10 rows of .*sums\.jsonl and is now"),
        ({"chat_template": tmp_path / "t.jinja"}, "the chat template has changed"),
        ({"batch_size": 2}, "--batch-size was 4 and is now 2"),
        ({"algorithm": "grpo", "reward": "exact"}, "--algorithm was 'sft' and is now 'grpo'"),
        ({"steps": 1}, "already at step 2"),
    ]:
        with pytest.raises(InputError, match=message):
            inphase.train(**job | change)
        assert snapshot(job["out"]) == before


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("tokenizer.json", "<think>", "<ponder>", "the tokenizer of .*copy is not the one"),
        ("tokenizer_config.json", "m.role", "m.role[0]", "the chat template of .*copy is not"),
    ],
)
def test_other_text_files_beside_the_same_weights_are_refused(
    job, tmp_path, file, old, new, message
):
    inphase.train(**job, algorithm="sft")
    copy = shutil.copytree(job["model"], tmp_path / "copy")
    (copy / file).write_text((copy / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        inphase.train(**job | {"model": copy, "steps": 3}, algorithm="sft")


def test_a_trained_model_whose_checkpoints_are_gone_is_not_replaced(job):
    inphase.train(**job, algorithm="sft")
    shutil.rmtree(job["out"] / "checkpoints")
    before = snapshot(job["out"])
    with pytest.raises(inphase.InputError, match="no checkpoint to resume from"):
        inphase.train(**job, algorithm="sft")
    assert snapshot(job["out"]) == before


def test_files_added_to_the_results_outlive_further_training(job):
    options = job | {"algorithm": "sft", "lora_rank": 2}
    inphase.train(**options)
    notes = [job["out"] / name for name in ("model/README.md", "adapter/scores/gsm8k.txt")]
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text("mine")
    weights = (job["out"] / "model/model.safetensors").read_bytes()
    inphase.train(**options | {"steps": 3})
    assert [note.read_text() for note in notes] == ["mine", "mine"]
    assert (job["out"] / "model/model.safetensors").read_bytes() != weights


def test_a_reply_limit_that_max_length_shortens_is_reported(job, capsys):
    options = {"apply_chat_template": False, "max_length": 6, "reward": "exact"}
    steps = inphase.train(**job | options)
    assert "shortens the reply limit of 10 rows, to as little as 2" in capsys.readouterr().err
    assert max(step["rollout/response_len/max"] for step in steps) == 2


def test_two_runs_cannot_share_a_folder(job):
    with claim_folder(job["out"]), pytest.raises(InputError, match="another run is writing"):
        inphase.train(**job, algorithm="sft")
    assert len(inphase.train(**job, algorithm="sft")) == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", {"step": 1}, "is not empty and holds no run"),
        (MARKER, {"format": 2}, "in format 2, but this inphase reads format 1"),
    ],
)
def test_a_foreign_folder_is_refused_and_untouched(name, content, message, job):
    job["out"].mkdir()
    (job["out"] / name).write_text(json.dumps(content))
    before = snapshot(job["out"])
    with pytest.raises(InputError, match=message):
        inphase.train(**job, algorithm="sft")
    assert snapshot(job["out"]) == before
