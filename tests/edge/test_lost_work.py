"""A run keeps its work and its user's files when the files around it are damaged or change."""

import json
import shutil
import sys
import threading
from pathlib import Path

import huggingface_hub
import inphase
import pytest
from edge_support import (
    in_second_step,
    parity,
    read_metrics,
    saved,
    snapshot,
    weights,
    write_rows,
)
from inphase import InputError, _engine


def test_a_damaged_checkpoint_is_passed_over_by_export_and_by_training(sft, cli, tmp_path):
    out = sft["out"]
    inphase.train(**sft, save_every=1)
    path = out / "checkpoints/step-000002/weights.safetensors"
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)

    status, _, errors = cli("export", out, out=tmp_path / "export")
    assert status == 0 and "is corrupt" in errors and "the model of step 1" in errors
    assert cli("export", path.parent, out=tmp_path / "named")[0] == 2
    status, _, errors = cli("train", **sft | {"steps": 3})
    assert status == 0 and "set aside as damaged-step-000002" in errors
    assert "resuming after step 1" in errors
    inphase.train(**sft | {"steps": 3, "out": tmp_path / "unbroken"})
    assert weights(out / "model") == weights(tmp_path / "unbroken/model")
    assert [entry["step"] for entry in read_metrics(out)] == [1, 2, 3]


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_a_run_is_safe_from_the_run_whose_model_it_started_from(sft, lora, cli, tmp_path):
    first = sft["out"]
    inphase.train(**sft)
    shutil.copytree(first / "model", tmp_path / "as it was")
    second = sft | lora | {"model": first / "model", "out": tmp_path / "second"}
    inphase.train(**second)
    inphase.train(**sft | {"steps": 3})
    assert weights(first / "model") != weights(tmp_path / "as it was")
    inphase.train(**second | {"steps": 3})
    shutil.rmtree(first)
    inphase.train(**second | {"steps": 4})
    assert cli("export", second["out"], out=tmp_path / "export")[0] == 0

    unbroken = {"model": tmp_path / "as it was", "out": tmp_path / "unbroken", "steps": 4}
    inphase.train(**second | unbroken)
    expected = weights(tmp_path / "unbroken/model")
    assert weights(second["out"] / "model") == weights(tmp_path / "export") == expected
    if lora:
        config = json.loads((second["out"] / "adapter/adapter_config.json").read_text())
        assert weights(Path(config["base_model_name_or_path"])) == weights(tmp_path / "as it was")


def test_a_checkpoint_is_not_loaded_into_an_adapter_of_another_scale(sft, tmp_path):
    inphase.train(**sft, lora_rank=2, lora_alpha=4)
    options = {"adapter": sft["out"] / "adapter", "device": "cpu"}
    inphase.Trainer(sft["model"], **options).save(tmp_path / "saved")
    config = options["adapter"] / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 8}))
    with pytest.raises(InputError, match="alpha was 4, but is now 8"):
        inphase.Trainer(sft["model"], **options).load(tmp_path / "saved")


def test_a_start_that_fails_leaves_no_copy_of_its_adapter(sft, tmp_path):
    inphase.train(**sft, lora_rank=2)
    adapter = sft["out"] / "adapter"
    for spoil in (lambda file: file.write_text("no tensors"), Path.unlink):
        spoil(adapter / "adapter_model.safetensors")
        with pytest.raises(InputError, match="/adapter/adapter_model"):
            inphase.train(**sft | {"out": tmp_path / "second"}, adapter=adapter)
        assert not (tmp_path / "second").exists()


def test_also_if_that_model_is_a_link_to_another_disk(sft, tmp_path):
    inphase.train(**sft)
    model = sft["out"] / "model"
    model.symlink_to(model.rename(tmp_path / "elsewhere"))
    second = sft | {"model": model, "out": tmp_path / "second"}
    inphase.train(**second)
    inphase.train(**sft | {"steps": 3})
    assert model.is_symlink() and len(inphase.train(**second | {"steps": 3})) == 3


def test_the_starting_model_may_be_replaced_in_mid_run(job, sft, tmp_path):
    inphase.train(**sft)
    reward = in_second_step(lambda: shutil.rmtree(sft["out"] / "model"))
    second = {"model": sft["out"] / "model", "out": tmp_path / "second"}
    inphase.train(**job | second, reward=reward, shuffle=False)
    assert weights(tmp_path / "second/model")


def test_a_user_s_file_is_in_the_model_folder_at_every_moment_of_a_replacement(sft):
    """So it is there whenever the process is killed."""
    inphase.train(**sft)
    note = sft["out"] / "model/scores/gsm8k.txt"
    note.parent.mkdir()
    note.write_text("mine")
    done, misses = threading.Event(), []

    def watch():
        while not done.is_set():
            # A look-up that began in the old folder may find it emptied; the next must succeed.
            misses.extend([] if note.exists() or note.exists() else [1])

    (watcher := threading.Thread(target=watch)).start()
    try:
        for _ in range(3):
            inphase.train(**sft)
    finally:
        done.set()
        watcher.join()
    assert not misses and note.read_text() == "mine"


def test_a_replacement_that_was_killed_between_two_renames_is_completed(sft):
    """That is how it goes on a file system that cannot swap two folders."""
    inphase.train(**sft)
    (sft["out"] / "model/README.md").write_text("mine")
    (sft["out"] / "model").rename(sft["out"] / ".inphase-displaced-model")
    inphase.train(**sft)
    assert (sft["out"] / "model/README.md").read_text() == "mine"
    assert not list(sft["out"].glob(".inphase-*"))


def test_a_finished_run_is_refused_other_settings(job, tmp_path, capsys):
    (code := tmp_path / "grade.py").write_text(
        "def reward(sample):\n    return sample.tokens[-1]\n"
    )
    job |= {"reward": f"{code}:reward"}
    steps = inphase.train(**job)
    before = snapshot(job["out"])
    for change in ({"lr": 0.5}, {"temperature": 0.7}, {"eval_data": job["data"]}):
        with pytest.raises(InputError, match=r"has finished its 2 steps with other settings: --"):
            inphase.train(**job | change)
    assert snapshot(job["out"]) == before
    assert inphase.train(**job, save_every=7, microbatch_tokens=100) == steps
    assert "had been trained before" in capsys.readouterr().err
    code.write_text("def reward(sample):\n    return 0\n")
    with pytest.raises(InputError, match="the content of --reward has changed"):
        inphase.train(**job)


@pytest.mark.parametrize("name", ["module", "lambda", "url", "hook_args", "teacher", "eval_data"])
def test_and_other_contents_under_the_same_settings(
    job, name, make_model, serve, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    server = serve(lambda request: (200, 1))

    def version(number):
        sys.modules.pop("versioned", None)
        Path("versioned.py").write_text(f"def reward(sample):\n    return {'1' * number}")
        write_rows(Path("held.jsonl"), [{"prompt": "a", "label": number}])
        if name == "teacher":
            shutil.copytree(make_model(seed=number), "teacher", dirs_exist_ok=True)
        own = {
            "module": {"reward": "versioned.reward"},
            "lambda": {"reward": eval(f"lambda sample: sample.tokens[-1] in {{'a', {number}}}")},
            "url": {"reward": f"{server}/judge/{number}"},
            "hook_args": {"hook_args": {"penalty": number}},
            "teacher": {"teacher": "teacher"},
            "eval_data": {"eval_data": "held.jsonl"},
        }
        return job | {"reward": parity, "steps": 1} | own[name]

    steps = inphase.train(**version(1))
    assert inphase.train(**version(1)) == steps
    with pytest.raises(
        InputError, match=r"other settings: the content of --[a-z-]+ has changed\. "
    ):
        inphase.train(**version(2))


def test_a_run_is_safe_from_a_new_commit_on_the_hub(sft, make_model, cli, tmp_path, monkeypatch):
    commits = [sft["model"]]

    def download(hub_id, revision, allow_patterns):
        number = len(commits) - 1 if revision is None else int(revision)
        return str(shutil.copytree(commits[number], tmp_path / str(number), dirs_exist_ok=True))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    inphase.train(**sft | {"model": "someone/tiny"})
    commits.append(make_model(seed=1))
    inphase.train(**sft | {"model": "someone/tiny", "steps": 3})
    assert cli("export", sft["out"], out=tmp_path / "export")[0] == 0
    inphase.train(**sft | {"steps": 3, "out": tmp_path / "unbroken"})
    expected = weights(tmp_path / "unbroken/model")
    assert weights(sft["out"] / "model") == weights(tmp_path / "export") == expected


@pytest.mark.parametrize("when", ["at import", "when called"])
def test_a_reward_that_changes_directory_moves_nothing(job, tmp_path, monkeypatch, when):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(job["model"], "base")
    leave = f"os.chdir({str(elsewhere)!r})"
    lines = ["import os", leave if when == "at import" else "", "def reward(sample):"]
    Path("grade.py").write_text("\n".join([*lines, f"    {leave}", "    return sample.tokens[-1]"]))
    relative = {"model": "base", "data": "sums.jsonl", "eval_data": "sums.jsonl", "out": "run"}
    inphase.train(**job | relative, reward="grade.py:reward", save_every=1)
    assert Path.cwd() == tmp_path and not list(elsewhere.iterdir())
    assert saved(Path("run")) == ["step-000001", "step-000002"]
    assert weights(Path("run/model")) and len(read_metrics(Path("run"))) == 2
    assert json.loads(_engine.latest_checkpoint("run").metadata)["data"] == str(job["data"])


def test_no_secret_of_a_url_is_in_a_checkpoint(job, serve):
    server = serve(lambda request: (200, 1.0)).replace("//", "//me:hunter2@")
    inphase.train(**job, reward=f"{server}/hooks/hunter3?key=hunter4", hook_args={"k": "hunter5"})
    assert "hunter" not in (job["out"] / "checkpoints/step-000002/state.json").read_text()
