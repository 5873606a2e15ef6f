"""Three unmodified recipes of tinker-cookbook learn on a tiny model: `make test-cookbook`."""

import json
from statistics import fmean

import pytest
from edge_support import assistant, run_python, user, write_model_files, write_rows
from inphase import _engine
from tinker_support import training_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("cookbook")
    files = write_model_files(root / "files")
    _engine.Model(str(files), "cpu", "float32", 0).export(str(root / "model"))
    with training_server(root / "model", root / "out") as running:
        yield running


def metrics_of(recipe, server, folder, **settings):
    settings |= {"model_name": server.model, "renderer_name": "qwen3_instruct"}
    words = [f"{name}={value}" for name, value in settings.items()]
    module = f"tinker_cookbook.recipes.{recipe}.train"
    run = run_python("-m", module, f"log_path={folder / 'log'}", *words, cwd=folder, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    return list(map(json.loads, (folder / "log/metrics.jsonl").read_text().splitlines()))


def first_and_last(steps, name):
    values = [step[name] for step in steps if name in step]
    print(name, values[0], "to", fmean(values[-3:]))
    return values[0], fmean(values[-3:])


def test_supervised(server, tmp_path):
    rows = [{"messages": [user(f"Say {n}"), assistant("hello there")]} for n in range(640)]
    data = write_rows(tmp_path / "chats.jsonl", rows)
    steps = metrics_of("chat_sl", server, tmp_path, dataset=data, batch_size=8, learning_rate=5e-3)
    first, last = first_and_last(steps, "train_mean_nll")
    assert last < first / 10


def test_reinforcement(server, tmp_path):
    """So small a model learns the form of an answer, and not to add."""
    settings = {"env": "arithmetic", "loss_fn": "importance_sampling", "learning_rate": 5e-3}
    sizes = {"groups_per_batch": 8, "group_size": 16, "max_steps": 25}
    steps = metrics_of("math_rl", server, tmp_path, **settings, **sizes)
    first, last = first_and_last(steps, "env/all/format")
    assert (first < 0.1, last > 0.9) == (True, True)


def test_preferences(server, tmp_path):
    """`datasets` takes a folder with a set's name before the hub's."""
    (folder := tmp_path / "Anthropic/hh-rlhf").mkdir(parents=True)
    starts = [f"\n\nHuman: Question {n}\n\nAssistant:" for n in range(1024)]
    rows = [{"chosen": f"{start} yes", "rejected": f"{start} no"} for start in starts]
    for split in ("train", "test"):
        write_rows(folder / f"{split}.jsonl", rows)
    settings = {"batch_size": 16, "learning_rate": 3e-3, "max_steps": 20}
    steps = metrics_of("preference.dpo", server, tmp_path, **settings)
    first, last = first_and_last(steps, "dpo_loss")
    assert first == pytest.approx(0.693, abs=1e-3)
    assert last < 0.3
