"""Checksums find any change to a checkpoint, and pruning removes only what nobody asked to keep."""

import json
import random
import shutil

import pytest
import xxhash
from engine_models import random_sequences, read_tensors
from engine_oracle import assert_same_bits
from engine_runs import Job
from inphase import _engine
from inphase._engine import DamagedCheckpoint, InputError, Row

ROWS = [Row(tokens) for tokens in random_sequences([5, 12, 2, 9, 7])]
# With a critic and waiting groups, a checkpoint has every kind of file.
PPO = {"algorithm": "ppo", "sample_ahead": 1, "max_new_tokens": 3, "batch_size": 2, "save_every": 1}
FILES = [
    *("buffer.bin", "buffer.json", "critic.json", "state.json"),
    *(f"{who}{what}.safetensors" for who in ("", "critic-") for what in ("weights", "optimizer")),
]


def flip_a_bit(path, rng):
    data = bytearray(path.read_bytes())
    data[rng.choice([n for n, byte in enumerate(data) if byte not in b" \n"])] ^= (
        1 << rng.randrange(8)
    )
    path.write_bytes(data)


def zero_the_second_half(path, rng):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def cut(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size - 1)])


def remove(path, rng):
    path.unlink()


def take_the_older(path, rng):
    shutil.copy(path.parent.with_name("step-000001") / path.name, path)


def names(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def start(zoo):
    return lambda out: Job(zoo.folder("llama"), "cpu", ROWS, out, steps=4, **PPO)


@pytest.fixture(scope="module")
def stopped(start, tmp_path_factory):
    job = start(tmp_path_factory.mktemp("stopped"))
    job.should_stop = lambda: job.engine.step == 2
    assert job.run() is False
    return job.out


@pytest.fixture
def out(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def test_the_checksums_are_xxh3_of_every_file_and_of_the_state(stopped):
    folder = stopped / "checkpoints/step-000002"
    assert sorted(path.name for path in folder.iterdir()) == sorted(FILES)
    state = json.loads((folder / "state.json").read_text())
    assert state["format_version"] == 2
    others = {*FILES} - {"state.json"}
    assert state["files"] == {
        n: xxhash.xxh3_64_hexdigest((folder / n).read_bytes()) for n in others
    }
    checksum = state.pop("checksum")
    compact = json.dumps(state, sort_keys=True, separators=(",", ":"))
    assert checksum == xxhash.xxh3_64_hexdigest(compact.encode())


@pytest.mark.parametrize("harm", [flip_a_bit, zero_the_second_half, cut, remove, take_the_older])
def test_harm_to_any_file_sets_its_checkpoint_aside(start, stopped, tmp_path, harm):
    for file in FILES:
        out = shutil.copytree(stopped, tmp_path / file)
        harm(out / "checkpoints/step-000002" / file, random.Random(file))
        engine = start(out).engine
        assert engine.step == 1, file
        assert names(out) == ["damaged-step-000002", "step-000001"]
        (remark,) = engine.remarks
        assert "step-000002" in remark and "set aside" in remark


@pytest.mark.parametrize(
    "edit", [{"step": 3}, {"rows_done": 0}, {"notes": ""}, {"format_version": 1}, {"files": {}}]
)
def test_an_edited_state_is_set_aside_and_the_run_ends_as_an_unbroken_one(start, out, edit):
    path = out / "checkpoints/step-000002/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    resumed = start(out).finish()
    assert len(resumed.history) == 3
    unbroken = start(out.with_name("unbroken")).finish()
    assert_same_bits(read_tensors(out / "model"), read_tensors(unbroken.out / "model"))
    assert "damaged-step-000002" in names(out)


def test_a_state_that_was_only_reformatted_is_sound(start, out):
    path = out / "checkpoints/step-000002/state.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4))
    assert start(out).engine.step == 2


def test_if_all_are_damaged_the_run_is_refused_and_nothing_moves(start, out):
    for step in (1, 2):
        flip_a_bit(out / f"checkpoints/step-00000{step}/optimizer.safetensors", random.Random(0))
    with pytest.raises(InputError, match=r"step-000002/optimizer.* no earlier checkpoint is sound"):
        start(out)
    assert names(out) == ["step-000001", "step-000002"]


def test_an_export_needs_sound_weights_but_no_optimizer(zoo, out):
    folder = out / "checkpoints/step-000002"
    (folder / "optimizer.safetensors").unlink()
    _engine.export_checkpoint(str(folder), zoo.folder("llama"), str(out / "first"))
    zero_the_second_half(folder / "weights.safetensors", None)
    with pytest.raises(DamagedCheckpoint, match=r"weights\.safetensors is corrupt"):
        _engine.export_checkpoint(str(folder), zoo.folder("llama"), str(out / "second"))
    assert not (out / "second").exists()


def train(zoo, out, steps, **options):
    Job(zoo.folder("llama"), "cpu", ROWS, out, steps, **{"save_every": 1} | options).finish()
    return [int(name.removeprefix("step-")) for name in names(out)]


@pytest.mark.parametrize(("keep", "kept"), [(0, [1, 2, 3, 4, 5]), (3, [3, 4, 5]), (1, [])])
def test_what_was_kept_outlives_a_resume_that_keeps_fewer(zoo, tmp_path, keep, kept):
    train(zoo, tmp_path, 5, keep_checkpoints=keep)
    assert train(zoo, tmp_path, 9, keep_checkpoints=2) == [*kept, 8, 9]


def test_a_checkpoint_that_holds_a_user_s_file_is_not_pruned(zoo, tmp_path):
    train(zoo, tmp_path, 2, keep_checkpoints=1)
    (tmp_path / "checkpoints/step-000002/scores.txt").write_text("the best so far")
    assert train(zoo, tmp_path, 4, keep_checkpoints=1) == [2, 4]


@pytest.mark.parametrize(
    ("every", "keep", "minutes", "expected"),
    [
        (3, 2, 1e-12, [3, 6, 8]),
        (3, 0, 1e-12, [3, 6, 8]),
        (0, 2, 1e-12, [7, 8]),
        (0, 1, 1e-12, [8]),
        (3, 2, 1e6, [3, 6]),
    ],
)
def test_saves_by_time_push_out_no_others(zoo, tmp_path, every, keep, minutes, expected):
    options = {"save_every": every, "keep_checkpoints": keep, "save_minutes": minutes}
    job, seen = Job(zoo.folder("llama"), "cpu", ROWS, tmp_path, 9, **options), []
    job.after_step = lambda step, metrics: seen.extend(names(tmp_path) if step == 9 else [])
    job.finish()
    assert [int(name.removeprefix("step-")) for name in seen] == expected
