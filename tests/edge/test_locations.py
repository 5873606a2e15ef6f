"""Files, globs, folders, hub ids and slices."""

import itertools
import json
import shutil
from pathlib import Path

import huggingface_hub
import inphase
import pytest
from edge_support import write_rows
from huggingface_hub.utils import filter_repo_objects
from inphase import InputError
from inphase.config.recipe import read_recipe
from inphase.files import Location, read_records


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(folder, *names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(Path(folder, name), [{"prompt": name, "label": 1}])


def prompts(path, **options):
    return [record.fields["prompt"] for record in read_records(path, **options)]


def test_a_slice_is_pythons_and_runs_over_all_files():
    write_rows(Path("a1.jsonl"), [{"prompt": n} for n in (0, 1, 2)])
    write_rows(Path("a2.jsonl"), [{"prompt": n} for n in (3, 4)])
    for start, stop in itertools.product([None, *range(-7, 8)], repeat=2):
        path = f"a*.jsonl@[{start}:{stop}]".replace("None", "")
        assert prompts(path) == [0, 1, 2, 3, 4][start:stop], path


def test_a_slice_past_the_end_is_pointed_out(capsys):
    write_rows(Path("a"), [{"prompt": n} for n in range(5)])
    assert len(prompts("a@[:5]") + prompts("a@[-5:]") + prompts("a@[1:-1]")) == 13
    assert not capsys.readouterr().err
    assert prompts("a@[3:6]") == [3, 4]
    assert "a@[3:6]: the slice reaches past the 5 rows" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a@[0:0]", "a[1].jsonl", "a*"])
def test_a_file_of_the_very_name_comes_first(name):
    make(".", name, "a", "a1.jsonl")
    assert prompts(name) == [name]


def test_a_folder_is_read_in_order_and_what_is_not_read_is_named(capsys):
    make("set", "part-10.jsonl", "part-2.json", "more/x.jsonl", ".cache/y.json", "notes.txt")
    make("set", "dataset_info.json")
    assert prompts("set") == ["more/x.jsonl", "part-2.json", "part-10.jsonl"]
    assert "but not 2 files (dataset_info.json, notes.txt)" in capsys.readouterr().err
    assert prompts("set/**/*.jsonl") == ["more/x.jsonl", "part-10.jsonl"]
    Path("set/more/loop").symlink_to("..")
    assert len(prompts("set")) == 3


@pytest.mark.parametrize(
    ("trained", "held_out", "others"),
    [
        (["train-0.jsonl", "train-1.jsonl"], ["test-0.jsonl"], ["dev.jsonl", "latest.jsonl"]),
        (["data/Train/a.jsonl"], ["data/validation/a.jsonl"], []),
        (["contest.jsonl"], ["contest_val.jsonl"], []),
    ],
)
def test_held_out_files_are_never_trained_on(trained, held_out, others):
    make("set", *trained, *held_out, *others)
    assert (prompts("set"), prompts("set", held_out=True)) == (trained, held_out)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["main/train.jsonl", "socratic/train.jsonl"], r"2 folders \(main, socratic\); choose one"),
        (["test.jsonl"], "set has only held-out rows"),
        (["README.md"], "set holds no JSONL"),
    ],
)
def test_a_doubtful_folder_is_refused(names, message):
    make("set", *names)
    with pytest.raises(InputError, match=message):
        prompts("set")


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the hub, which has the data set owner/name. Returns the cache."""
    names = ["README.md", "main/train-0.jsonl", "main/test-0.jsonl", "other/train-0.jsonl"]
    make("published", *names)

    def list_files(hub_id, repo_type):
        if (hub_id, repo_type) != ("owner/name", "dataset"):
            raise ConnectionError("404 Not Found")
        return names

    def download(hub_id, repo_type, allow_patterns, local_files_only=False):
        for name in filter_repo_objects(
            list_files(hub_id, repo_type), allow_patterns=allow_patterns
        ):
            Path("cache", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path("published", name), Path("cache", name))
        return "cache"

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return Path("cache")


def test_a_hub_id_fetches_just_the_split_that_is_read(hub):
    (record,) = read_records("owner/name/main@[:1]")
    assert record.place == "owner/name/main/train-0.jsonl:1"
    assert list(hub.rglob("*.*")) == [hub / "main/train-0.jsonl"]
    assert prompts("owner/name", held_out=True) == ["main/test-0.jsonl"]
    assert prompts("owner/name/*/train-*") == ["main/train-0.jsonl", "other/train-0.jsonl"]
    with pytest.raises(InputError, match="choose one, as in owner/name/main"):
        prompts("owner/name")
    with pytest.raises(InputError, match=r"owner/typo is not a file or folder here.*404 Not Found"):
        prompts("owner/typo")


@pytest.mark.parametrize("path", ["published/typo", "typo/train.jsonl"])
def test_a_mistyped_path_is_no_hub_id(path, hub):
    with pytest.raises(InputError, match=f"cannot read {path}: No such file"):
        prompts(path)


def test_the_hubs_cache_serves_offline(tmp_path, monkeypatch, capsys):
    repository, commit = tmp_path / "cache/datasets--owner--name", "0" * 40
    make(repository / "snapshots" / commit, "data/train.jsonl")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert prompts("owner/name") == ["data/train.jsonl"]
    assert "using only the files fetched earlier" in capsys.readouterr().err


@pytest.mark.parametrize(
    "path", ["a/test.jsonl", "test.txt", "test.CSV.gz@[:5]", "a/test-*.parquet", "a/test/"]
)
def test_a_held_out_set_is_named_for_its_file(path):
    assert Location.parse(path).title == "test"


def test_globs_and_slices_are_found_beside_the_recipe_and_train(model_dir):
    make("job[1]", "set/train.jsonl", "set/test.jsonl")
    Path("job[1]/r.yaml").write_text("data: set/tr*.jsonl\neval_data: set@[:1]\nalgorithm: sft")
    assert prompts(read_recipe("job[1]/r.yaml")["data"]) == ["set/train.jsonl"]
    (step,) = inphase.train("job[1]/r.yaml", model=model_dir, out="run", device="cpu")
    assert step == json.loads(Path("run/metrics.jsonl").read_text())
    assert step["eval/before/set-loss"] != step["train/loss"]
