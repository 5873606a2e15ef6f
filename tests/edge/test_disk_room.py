"""A run that would fill its disk is refused before it loads."""

import itertools
import shutil

import inphase
import pytest
from edge_support import saved
from inphase import InputError

GIB = 2**30


@pytest.fixture
def leave_free(monkeypatch, tmp_path):
    whole = shutil.disk_usage(tmp_path)
    return lambda size: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: whole._replace(free=round(size))
    )


def weight_bytes(folder):
    return sum(x.stat().st_size for x in folder.glob("*.safetensors"))


def test_a_disk_needs_room_for_a_merged_model_in_float32(sft, leave_free, tmp_path):
    options = sft | {"lora_rank": 1, "lr": 1e-6, "save_minutes": 0}
    inphase.train(**options | {"out": tmp_path / "sizes"})
    leave_free(0.98 * weight_bytes(tmp_path / "sizes" / "model"))
    with pytest.raises(InputError, match=r"1 model of up to .* MiB.*; use --no-merge, or another"):
        inphase.train(**options)
    inphase.train(**options, merge=False)
    assert weight_bytes(sft["out"] / "adapter") == weight_bytes(tmp_path / "sizes" / "adapter")
    assert not (sft["out"] / "model").exists()

    with pytest.raises(InputError, match="0 checkpoints"):  # the old model goes after the new one
        inphase.train(**options | {"out": tmp_path / "sizes"})
    leave_free(GIB)
    with pytest.raises(InputError, match=r"--no-merge would leave .*model outdated"):
        inphase.train(**options | {"out": tmp_path / "sizes"}, merge=False)
    inphase.train(**options)
    assert weight_bytes(sft["out"] / "model") == weight_bytes(tmp_path / "sizes" / "model")


def test_a_disk_needs_room_for_each_export_on_the_way(sft, leave_free, tmp_path):
    inphase.train(**sft | {"out": tmp_path / "sizes"})
    leave_free(9 * weight_bytes(tmp_path / "sizes" / "model"))
    options = sft | {"steps": 8, "save_every": 1, "keep_checkpoints": 1}
    with pytest.raises(InputError, match=r"exports 9 models of.*use --save-hf without \{rollout"):
        inphase.train(**options, save_hf=str(tmp_path / "hf{rollout_id}"))
    assert len(inphase.train(**options, save_hf=str(tmp_path / "hf"))) == 8


def test_a_dry_run_tells_of_a_disk_that_is_too_small(sft, leave_free, tmp_path, capsys):
    out = tmp_path / "new" / "run"
    for free, is_told in ((1000, True), (GIB, False)):
        leave_free(free)
        inphase.train(**sft | {"out": out}, dry_run=True)
        assert ("This disk is too small: the run needs" in capsys.readouterr().out) == is_told
    assert not out.parent.exists()


def test_a_disk_needs_room_for_what_is_kept(sft, leave_free, tmp_path):
    inphase.train(**sft | {"out": tmp_path / "sizes"})
    each = sum(x.stat().st_size for x in (tmp_path / "sizes").glob("checkpoints/*/*.safetensors"))

    def with_room(checkpoints):
        leave_free(checkpoints * each)

    options = sft | {"steps": 4, "save_every": 1}
    with_room(2.5)
    with pytest.raises(InputError, match=r"3 checkpoints of .*; use --keep-checkpoints 1, or "):
        inphase.train(**options)
    assert saved(sft["out"]) == []
    inphase.train(**options, keep_checkpoints=1)
    with_room(1)  # beside what the run holds
    assert len(inphase.train(**options | {"steps": 6}, keep_checkpoints=1)) == 6


UNTIMED, TIMED = {"save_minutes": 0}, {"save_minutes": 1e-9}


@pytest.mark.parametrize(
    ("earlier", "options"),
    [
        (None, UNTIMED),
        (None, TIMED),
        (None, TIMED | {"steps": 2}),
        (None, TIMED | {"keep_checkpoints": 1}),
        (None, TIMED | {"save_every": 2}),
        (None, TIMED | {"save_every": 2, "keep_checkpoints": 1}),
        (None, TIMED | {"save_every": 2, "keep_checkpoints": 0}),
        ({}, UNTIMED),
        ({}, UNTIMED | {"keep_checkpoints": 1}),
        ({"save_every": 1}, UNTIMED),
        ({"save_every": 1}, TIMED),
        (TIMED, UNTIMED),
        ({"save_every": 1, "keep_checkpoints": 0}, UNTIMED | {"save_every": 2}),
    ],
    ids=str,
)
def test_the_room_asked_for_is_what_the_run_takes(job, leave_free, tmp_path, earlier, options):
    watched, seen = tmp_path / "watched", []

    def reward(sample):
        seen.append(set(saved(watched)))
        return len(sample.response)

    job |= {"reward": reward}
    if earlier is not None:
        inphase.train(**job | earlier)
        shutil.copytree(job["out"], watched)
    options = job | {"steps": 6} | options
    seen.clear()
    inphase.train(**options | {"out": watched})
    seen.append(set(saved(watched)))

    # A save's new checkpoint lies beside all that were there before it.
    most = max(len(before | after) for before, after in itertools.pairwise(seen))
    each = weight_bytes(watched / "checkpoints" / max(seen[-1]))
    at_the_end = len(seen[-1]) * each + weight_bytes(watched / "model")
    growth = max(most * each, at_the_end) - len(seen[0]) * each
    leave_free(growth - 0.1 * each)
    with pytest.raises(InputError, match="of disk"):
        inphase.train(**options)
    leave_free(growth + 0.1 * each)
    assert len(inphase.train(**options)) == options["steps"]


def test_a_refusal_offers_to_save_by_steps_alone(sft, leave_free, tmp_path):
    inphase.train(**sft | {"out": tmp_path / "sizes"})
    leave_free(1.5 * weight_bytes(tmp_path / "sizes" / "checkpoints" / "step-000002"))
    with pytest.raises(InputError, match="; use --save-minutes 0, or --lora-rank"):
        inphase.train(**sft)
    assert len(inphase.train(**sft, save_minutes=0)) == 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reference_that_has_moved_counts(job, leave_free, tmp_path, dtype):
    job |= UNTIMED | {"reward": lambda sample: len(sample.response), "dtype": dtype}
    job |= {"kl_loss_coef": 0.1, "ref_update_every": 1}
    inphase.train(**job | {"out": tmp_path / "sizes"})
    size = sum(x.stat().st_size for x in (tmp_path / "sizes").rglob("*.safetensors"))
    leave_free(0.93 * size)
    with pytest.raises(InputError, match="of disk"):
        inphase.train(**job)
    leave_free(1.05 * size)
    assert len(inphase.train(**job)) == 2


def test_the_saves_of_best_scores_count(sft, leave_free, tmp_path):
    sft |= UNTIMED | {"steps": 4, "eval_data": sft["data"], "eval_every": 1}
    inphase.train(**sft | {"out": tmp_path / "sizes"})
    leave_free(2.5 * weight_bytes(tmp_path / "sizes" / "checkpoints" / "step-000004"))
    with pytest.raises(InputError, match="up to 4 checkpoints"):
        inphase.train(**sft, keep_best="sums")
    assert len(inphase.train(**sft)) == 4
