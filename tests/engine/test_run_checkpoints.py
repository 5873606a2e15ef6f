"""A run that is broken off and resumed ends where an unbroken one does, and what it saves."""

import functools
import itertools
import json

import pytest
import torch
from engine_models import CONFIGS, random_sequences, read_tensors, write_folder
from engine_oracle import assert_same_bits, load_oracle, relative_error
from engine_runs import Job, drop_checksums
from inphase import _engine
from inphase._engine import InputError, Row, SamplingOptions
from safetensors.torch import save_file

ROWS = [Row(tokens) for tokens in random_sequences([5, 12, 2, 9, 7])]
STEPS = 5  # an epoch has three
BUSY = {"batch_size": 2, "shuffle": True, "seed": 7, "weight_decay": 0.1, "clip_grad": 1.0}
GRPO = {"algorithm": "grpo", "kl_loss_coef": 0.1, "updates_per_step": 2, "max_new_tokens": 5}
BFLOAT16 = {"dtype": "bfloat16", "moment_dtype": "bfloat16"}
KINDS = {
    "sft-float32": {"lr_schedule": "cosine", "warmup_steps": 2},
    "sft-bfloat16": BFLOAT16,
    "sft-sgd-bfloat16": {"dtype": "bfloat16", "optimizer": "sgd"},
    "grpo-float32": GRPO,
    "grpo-bfloat16": GRPO | BFLOAT16,
    "grpo-random-weights": GRPO | {"random_weights": True},
}


@pytest.fixture(scope="module")
def start(zoo, device):
    if device != "cpu":
        pytest.skip("only the CPU promises the same bits from run to run")
    return lambda kind, out: Job(
        zoo.folder("qwen3.5"), device, ROWS, out, STEPS, **BUSY, **KINDS[kind]
    )


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    return functools.cache(lambda kind: start(kind, tmp_path_factory.mktemp(kind)).finish())


def untimed(history):
    return [{k: v for k, v in step.metrics.items() if "perf/" not in k} for step in history]


def assert_same_end(job, expected):
    assert job.history
    assert untimed(job.history) == untimed(expected.history[-len(job.history) :])
    for file in ("weights", "optimizer"):
        assert_same_bits(job.saved(file), expected.saved(file))
    assert_same_bits(read_tensors(job.out / "model"), read_tensors(expected.out / "model"))


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").iterdir())


@pytest.mark.parametrize("kind", KINDS)
def test_resuming_within_and_at_the_end_of_an_epoch(start, unbroken, tmp_path, kind):
    for stop_at in (1, 3):
        job = start(kind, tmp_path)
        job.should_stop = lambda job=job, stop_at=stop_at: job.engine.step == stop_at
        assert job.run() is False
        assert _engine.latest_checkpoint(str(tmp_path)).step == stop_at
    assert not (tmp_path / "model").exists()
    assert_same_end(start(kind, tmp_path).finish(), unbroken(kind))


@pytest.mark.parametrize("kind", ["grpo-float32", "grpo-bfloat16"])
def test_resuming_after_a_stop_in_the_middle_of_a_rollout(start, unbroken, tmp_path, kind):
    job = start(kind, tmp_path)
    polls = itertools.count()
    job.should_stop = lambda: job.engine.step == 3 and next(polls) == 3
    assert job.run() is False
    assert job.current is not job.history[-1] and not hasattr(job.current, "replies")
    assert saved_steps(tmp_path) == [3]
    assert_same_end(start(kind, tmp_path).finish(), unbroken(kind))


@pytest.mark.parametrize("hook", ["rows", "rewards", "after_step"])
def test_resuming_after_a_hook_raises(start, unbroken, tmp_path, hook):
    job = start("grpo-float32", tmp_path)
    working = getattr(job, hook)

    def failing(*arguments):
        if job.engine.step == 2:
            raise ZeroDivisionError("from the hook")
        return working(*arguments)

    setattr(job, hook, failing)
    with pytest.raises(ZeroDivisionError, match="from the hook"):
        job.run()
    assert saved_steps(tmp_path) == [2]
    assert_same_end(start("grpo-float32", tmp_path).finish(), unbroken("grpo-float32"))


def test_evaluating_between_steps_does_not_disturb_training(start, unbroken, tmp_path):
    job = start("grpo-bfloat16", tmp_path)

    def evaluate(step, metrics):
        job.engine.model.generate(ROWS, SamplingOptions(max_new_tokens=3, group_size=4))
        job.engine.model.loss(ROWS)
        Job.after_step(job, step, metrics)

    job.after_step = evaluate
    assert_same_end(job.finish(), unbroken("grpo-bfloat16"))


@pytest.mark.usefixtures("kernels_only")
def test_a_finished_run_goes_on_with_more_steps(zoo, device, tmp_path):
    def train(out, steps):
        folder = zoo.folder("wide-qwen3.5")
        return Job(folder, device, ROWS, tmp_path / out, steps, lr=1e-6, **BFLOAT16).finish()

    def travelled(job):
        before, after = read_tensors(zoo.root / "wide-qwen3.5"), job.saved()
        return torch.cat([(after[name] - before[name]).flatten() for name in before])

    train("extended", 2)
    extended = train("extended", 4)
    assert len(extended.history) == 2
    # A GPU adds in no fixed order. Lost moments or low bits would give an error near one half.
    assert relative_error(travelled(extended), travelled(train("unbroken", 4))) < 0.02
    assert_same_bits(read_tensors(extended.out / "model"), extended.saved())
    assert train("extended", 4).history == []


@pytest.mark.parametrize(("keep", "expected"), [(0, [2, 4, 6, 7]), (2, [6, 7]), (1, [7])])
def test_only_the_newest_checkpoints_are_kept(zoo, device, tmp_path, keep, expected):
    options = {"save_every": 2, "keep_checkpoints": keep}
    Job(zoo.folder("llama"), device, ROWS, tmp_path, 7, '{"é": 1}', **options).finish()
    assert saved_steps(tmp_path) == expected
    latest = _engine.latest_checkpoint(str(tmp_path))
    assert (latest.step, latest.metadata) == (7, '{"é": 1}')
    assert _engine.read_checkpoint(latest.folder).step == 7


@pytest.mark.parametrize("random_weights", [False, True])
def test_an_exported_checkpoint_equals_the_final_model(zoo, device, tmp_path, random_weights):
    folder = zoo.folder("qwen3.5")
    if random_weights:
        folder = write_folder(tmp_path / "config-only", CONFIGS["qwen3.5"])
    job = Job(folder, device, ROWS, tmp_path / "out", random_weights=random_weights).finish()
    checkpoint = _engine.latest_checkpoint(str(job.out)).folder
    _engine.export_checkpoint(checkpoint, folder, str(tmp_path / "export"))
    assert_same_bits(read_tensors(tmp_path / "export"), read_tensors(job.out / "model"))
    loaded = dict(load_oracle(tmp_path / "export").named_parameters())
    assert_same_bits({name: value.detach() for name, value in loaded.items()}, job.saved())


@pytest.fixture
def checkpoint(zoo, device, tmp_path):
    Job(zoo.folder("llama"), device, ROWS, tmp_path, steps=1).finish()
    return tmp_path / "checkpoints" / "step-000001"


def test_a_newer_format_is_refused(zoo, device, tmp_path, checkpoint):
    state = json.loads((checkpoint / "state.json").read_text())
    (checkpoint / "state.json").write_text(json.dumps(state | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        Job(zoo.folder("llama"), device, ROWS, tmp_path)


@pytest.mark.parametrize("file", ["state.json", "weights.safetensors", "optimizer.safetensors"])
def test_a_cut_checkpoint_is_refused(zoo, device, tmp_path, checkpoint, file):
    (checkpoint / file).write_bytes((checkpoint / file).read_bytes()[:-9])
    with pytest.raises(InputError, match=file):
        Job(zoo.folder("llama"), device, ROWS, tmp_path)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("lora_A.weight@1000000000,1000000000", [1, 1]), ("lora_A.weight@2,0", [48])],
    ids=["far out", "another rank"],
)
def test_a_stray_shard_is_refused_even_without_checksums(zoo, device, tmp_path, name, shape):
    job = Job(zoo.folder("llama"), device, ROWS, tmp_path, steps=1, lora_rank=2, lora_alpha=2)
    stray = {f"model.layers.0.mlp.down_proj.{name}": torch.ones(shape)}
    folder = tmp_path / "checkpoints" / "step-000001"
    save_file(job.finish().saved() | stray, folder / "other")
    (folder / "other").replace(folder / "weights.safetensors")
    drop_checksums(folder)
    with pytest.raises(InputError, match=r"is corrupt: .*shard"):
        _engine.export_checkpoint(str(folder), zoo.folder("llama"), str(tmp_path / "export"))


def test_without_a_damaged_checkpoint_the_one_before_resumes(zoo, device, tmp_path, checkpoint):
    Job(zoo.folder("llama"), device, ROWS, tmp_path, steps=2).finish()
    latest = checkpoint.with_name("step-000002")
    (latest / "state.json").write_text("{")
    latest.rename(latest.with_name("damaged"))
    assert Job(zoo.folder("llama"), device, ROWS, tmp_path).engine.step == 1


@pytest.mark.usefixtures("checkpoint")
def test_a_checkpoint_of_another_model_or_optimizer_is_refused(zoo, device, tmp_path):
    with pytest.raises(InputError, match="another optimizer"):
        Job(zoo.folder("llama"), device, ROWS, tmp_path, optimizer="sgd")
    with pytest.raises(InputError, match="has the shape"):
        Job(zoo.folder("qwen3"), device, ROWS, tmp_path)


def test_a_checkpoint_with_tensors_that_the_model_lacks_is_refused(zoo, device, tmp_path):
    Job(zoo.folder("llama-biases"), device, ROWS, tmp_path, steps=1).finish()
    with pytest.raises(InputError, match="bias"):
        Job(zoo.folder("llama"), device, ROWS, tmp_path)
    checkpoint = _engine.latest_checkpoint(str(tmp_path)).folder
    with pytest.raises(InputError, match="bias"):
        _engine.export_checkpoint(checkpoint, zoo.folder("llama"), str(tmp_path / "export"))
