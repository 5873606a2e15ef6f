"""A frozen base stays quantised, and computes what its widened values would."""

import functools

import pytest
import torch
from engine_models import CONFIGS, random_sequences, random_tensors, read_tensors, write_folder
from engine_oracle import (
    assert_all_close,
    assert_same_bits,
    assert_same_logprobs,
    joined,
    load_oracle,
    relative_error,
)
from engine_runs import Job
from engine_spellings import stored_in
from inphase import _engine, _testing
from inphase._engine import InputError, Model, Row, SamplingOptions, Tuning
from test_families import MXFP4, in_mxfp4

SEQUENCES = random_sequences([63, 2, 130, 9])
ROWS = [Row(sequence) for sequence in SEQUENCES]
SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 8}
CONFIG = CONFIGS["wide-qwen3.5-moe"] | SIZES  # with all experts, so that rounding changes no route
LORA = {"lora_rank": 8, "lora_alpha": 12.0, "lr": 0.02, "int4_group_size": 32}
GRPO = LORA | {"algorithm": "grpo", "kl_loss_coef": 0.1}
# The checkpoint, what the run rounds it to, and the share of bfloat16's bytes that may remain.
CASES = {
    "fp8": ("fp8", "none", 0.57),
    "int4": ("int4", "none", 0.35),
    "mxfp4": ("mxfp4", "none", 0.5),
    "to-fp8": ("plain", "fp8", 0.57),
    "to-int4": ("plain", "int4", 0.33),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For a scheme, the quantised folder and one with the same values."""

    @functools.cache
    def write(scheme):
        root = tmp_path_factory.mktemp(scheme)
        if scheme == "plain":
            return [write_folder(root / "plain", CONFIG, random_tensors(CONFIG))] * 2
        if scheme == "mxfp4":
            settings, (config, stored, plain) = MXFP4, in_mxfp4("wide-gpt-oss")
        else:
            config, (settings, stored, plain) = CONFIG, stored_in(scheme, CONFIG)
        return write_folder(root / "stored", config | settings, stored), write_folder(
            root / "plain", config, plain
        )

    return write


@pytest.mark.parametrize("case", CASES)
def test_it_keeps_its_size_and_samples_what_it_scores(folders, device, kernels_only, case):
    scheme, quantization, share = CASES[case]
    stored, plain = folders(scheme)
    tuning = functools.partial(Tuning, quantization=quantization, int4_group_size=32)
    model = Model(stored, device, "bfloat16", tuning=tuning())
    assert _testing.block_bytes(model) < share * _testing.block_bytes(
        Model(plain, device, "bfloat16")
    )
    wide = Model(plain, device, "bfloat16", tuning=tuning(widens=True))
    assert torch.equal(joined(model.logprobs(SEQUENCES)), joined(wide.logprobs(SEQUENCES)))

    def gap(sampler):
        replies = sampler.generate(ROWS, SamplingOptions(max_new_tokens=20, group_size=3))
        whole = [SEQUENCES[n // 3] + reply.tokens for n, reply in enumerate(replies)]
        return relative_error(
            joined(r.logprobs for r in replies), joined(x[-20:] for x in wide.logprobs(whole))
        )

    assert gap(model) <= 2 * gap(wide) + 1e-3


@pytest.mark.parametrize("case", ["fp8", "int4"])
def test_the_sampler_uses_the_live_adapter_beside_packed_weights(folders, device, case):
    options = GRPO | {"dtype": "bfloat16", "batch_size": 4, "microbatch_tokens": 500}
    packed, wide = (
        Job(folder, device, ROWS, widen_weights=widens, **options).finish()
        for folder, widens in zip(folders(case), (False, True), strict=True)
    )
    gap = "train/train_rollout_logprob_abs_diff"
    assert packed.metric(gap)[-1] <= 2 * wide.metric(gap)[-1] + 1e-3
    assert packed.metric("train/kl_loss")[-1] > 2 * packed.metric(gap)[-1]  # the adapter has moved


@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, "float32") for case in CASES), ("fp8", "bfloat16")]
)
def test_lora_takes_the_steps_that_it_takes_on_widened_weights(
    folders, device, tmp_path, case, dtype
):
    scheme, quantization, _ = CASES[case]
    options = LORA | {
        "dtype": dtype,
        "quantization": quantization,
        "microbatch_tokens": 500,
        "batch_size": 4,
    }
    packed, wide = (
        Job(
            folder, device, ROWS, tmp_path / str(widens), 2, widen_weights=widens, **options
        ).finish()
        for folder, widens in zip(folders(scheme), (False, True), strict=True)
    )
    assert _testing.block_bytes(packed.engine.model) < 0.6 * _testing.block_bytes(wide.engine.model)
    # A GPU adds up some gradients in any order, and few rows in another order than many.
    assert_all_close(packed.saved(), wide.saved(), 0 if device == "cpu" else 0.05)


@pytest.mark.parametrize("case", ["int4", "to-fp8"])
def test_exact_mode_holds(folders, device, kernels_only, case):
    scheme, quantization, _ = CASES[case]
    options = GRPO | {
        "exact": True,
        "dtype": "bfloat16",
        "quantization": quantization,
        "microbatch_tokens": 500,
    }
    job = Job(folders(scheme)[0], device, ROWS, steps=2, **options).finish()
    assert job.metric("train/kl_loss")[0] == 0 < job.metric("train/kl_loss")[1]
    assert job.metric("train/train_rollout_logprob_abs_diff") == [0, 0]


@pytest.mark.parametrize("case", ["fp8", "to-int4"])
def test_the_merged_export_is_the_model_that_was_trained(folders, device, tmp_path, case):
    scheme, quantization, _ = CASES[case]
    job = Job(
        folders(scheme)[0], device, ROWS, tmp_path, 2, quantization=quantization, **LORA
    ).finish()
    checkpoint = _engine.latest_checkpoint(str(tmp_path)).folder
    _engine.export_checkpoint(checkpoint, folders(scheme)[0], str(tmp_path / "merged"), "float32")
    assert_same_logprobs(job.engine.model, load_oracle(tmp_path / "merged"), SEQUENCES)


@pytest.mark.parametrize("quantization", ["int4", "int4-experts"])
def test_rounding_the_base_does_not_count_as_training_in_an_export(device, tmp_path, quantization):
    tensors = {name: x.bfloat16() for name, x in random_tensors(CONFIG).items()}
    start = write_folder(tmp_path / "start", CONFIG, tensors)
    options = LORA | {"lr": 1e-5, "quantization": quantization}
    job = Job(start, device, ROWS, tmp_path / "run", 2, **options).finish()
    checkpoint = _engine.latest_checkpoint(str(tmp_path / "run")).folder
    _engine.export_checkpoint(checkpoint, start, str(tmp_path / "merged"))
    assert_same_logprobs(job.engine.model, load_oracle(tmp_path / "merged"), SEQUENCES)


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_a_run_from_random_weights_resumes(zoo, tmp_path, quantization):
    def run(out, steps):
        options = GRPO | {"dtype": "bfloat16", "random_weights": True, "int4_group_size": 8}
        Job(
            zoo.folder("qwen3-moe"),
            "cpu",
            ROWS,
            tmp_path / out,
            steps,
            quantization=quantization,
            **options,
        ).finish()
        return read_tensors(tmp_path / out / "adapter") | read_tensors(tmp_path / out / "model")

    run("resumed", 1)
    assert_same_bits(run("resumed", 2), run("unbroken", 2))


def test_a_quantised_teacher_scores_as_its_values_do(folders, device):
    def advantages(teacher):
        job = Job(folders("plain")[0], device, ROWS, steps=1, algorithm="distill", teacher=teacher)
        return job.finish().metric("rollout/advantages")

    stored, plain = folders("int4")
    assert advantages(stored) == advantages(plain) != [0]


def test_a_critic_and_a_moving_reference_resume_on_a_quantised_base(folders, tmp_path):
    options = GRPO | {
        "algorithm": "ppo",
        "ref_update_every": 1,
        "lora_targets": ["experts", "lm_head"],
    }
    stored, plain = folders("int4")
    Job(stored, "cpu", ROWS[1::2], tmp_path / "resumed", 1, **options).finish()
    resumed = Job(stored, "cpu", ROWS[1::2], tmp_path / "resumed", 2, **options).finish()
    unbroken = Job(plain, "cpu", ROWS[1::2], tmp_path / "unbroken", 2, **options).finish()
    for stem in ("weights", "critic-weights"):
        assert_same_bits(resumed.saved(stem), unbroken.saved(stem))


def test_a_quantised_reward_model_scores_as_its_values_do(device, tmp_path):
    settings, stored, plain = stored_in("int4", CONFIG)
    config = CONFIG | {"architectures": ["Qwen3_5MoeForSequenceClassification"], "num_labels": 1}
    head = {"score.weight": torch.randn(1, CONFIG["hidden_size"])}
    packed = Model(
        write_folder(tmp_path / "stored", config | settings, stored | head), device, "float32"
    )
    wide = Model(write_folder(tmp_path / "plain", config, plain | head), device, "float32")
    assert _testing.block_bytes(packed) < _testing.block_bytes(wide) / 4
    assert torch.equal(packed.scores(ROWS, 500), wide.scores(ROWS, 500))


def test_training_all_weights_widens_them(folders, device, tmp_path):
    jobs = [
        Job(folder, device, ROWS, tmp_path / str(n), 1).finish()
        for n, folder in enumerate(folders("int4"))
    ]
    assert_all_close(jobs[0].saved(), jobs[1].saved(), 1e-4)


def test_a_code_that_is_no_number_is_refused(tmp_path):
    settings, stored, _ = stored_in("fp8", CONFIG)
    name = "model.layers.1.mlp.experts.3.up_proj.weight"
    stored[name].view(torch.uint8)[7, 9] = 0xFF
    with pytest.raises(InputError, match=f"{name}.*NaN or infinity"):
        Model(write_folder(tmp_path / "model", CONFIG | settings, stored), "cpu", "float32")


def test_only_a_widened_model_takes_new_weights(folders):
    stored, plain = folders("int4")
    with pytest.raises(InputError, match="--widen-weights"):
        _engine.reload_weights(Model(stored, "cpu", "float32"), plain)
    model, other = Model(stored, "cpu", "float32", tuning=Tuning(widens=True)), folders("plain")[0]
    _engine.reload_weights(model, other)
    assert model.logprobs(SEQUENCES) == Model(other, "cpu", "float32").logprobs(SEQUENCES)
