"""With no option set, the KL loss restrains, and replies from older weights are corrected."""

import json
from statistics import fmean

import inphase
import pytest
import torch
from edge_support import parity
from inphase import InputError, _engine
from inphase.slime.stock import generate


def options_of(run):
    return json.loads(_engine.latest_checkpoint(str(run)).metadata)["options"]


def test_score_centering_under_a_grammar_sums_over_the_allowed_tokens(job):
    options = {"score_centering": True, "exact": True, "updates_per_step": 2, "regex": "[0-9]{3}"}
    for step in inphase.train(**job, **options, reward=lambda sample: sample.index % 2):
        assert step["train/sc_sampler_head_mass"] == pytest.approx(1, abs=1e-5)
        assert step["train/skipped"] == 0 and 0 < abs(step["train/sc_correction"]) < 1


def test_the_default_kl_loss_holds_the_model_near_its_start(job, tmp_path, capsys):
    def kl(name, **options):
        run = job | {"out": tmp_path / name, "steps": 40, "lr": 1e-2, "reward": parity}
        steps = inphase.train(**run, kl_loss_coef=1, **options)[-10:]
        return fmean(step["rollout/log_probs"] - step["rollout/ref_log_probs"] for step in steps)

    held, free = kl("default"), kl("k1", kl_loss_type="k1")
    print(f"KL {held:.3f} by default, and {free:.3f} with k1")
    assert held < 0.2 and free > 4 * held
    assert capsys.readouterr().err.count("restrains nothing") == 1


@pytest.mark.parametrize(
    ("words", "estimator"),
    [
        ("--use-kl-loss --kl-loss-coef 0.1", "low_var_kl"),
        ("--use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k2", "k2"),
        ("--advantage-estimator reinforce_plus_plus --kl-coef 0.1", "k1"),
    ],
)
def test_the_estimator_under_slimes_flags(cli, job, words, estimator):
    paths = {"hf_checkpoint": job["model"], "prompt_data": job["data"], "save": job["out"]}
    sizes = {"num_rollout": 1, "n_samples_per_prompt": 2, "rollout_max_response_len": 2}
    status, _, errors = cli("train", *words.split(), **paths, **sizes, rm_type="f1", device="cpu")
    assert status == 0, errors
    assert options_of(job["out"])["kl_loss_type"] == estimator


@pytest.mark.parametrize(
    "stale", [{"sample_ahead": 1}, {"partial_rollout": True, "over_sampling": 8}], ids=str
)
def test_replies_from_older_weights_are_corrected(job, tmp_path, stale, capsys):
    def weights(name, **options):
        run = job | stale | {"out": tmp_path / name, "steps": 3, "lr": 1e-2, "reward": parity}
        inphase.train(**run, **options)
        return (tmp_path / name / "model" / "model.safetensors").read_bytes()

    by_default = weights("default")
    assert "without effect" not in capsys.readouterr().err
    assert by_default == weights("clip", correction="clip") != weights("none", correction="none")


@pytest.mark.parametrize("options", [{}, {"correction": "mask", "correction_high": 1.1}], ids=str)
def test_a_loss_hook_is_corrected_once(job, tmp_path, options):
    def plain(args, batch, logits, reducer):
        return -reducer(torch.cat(logits.log_probs) * torch.cat(batch["advantages"]))

    def correcting(args, batch, logits, reducer):
        ratios = (torch.cat(batch["log_probs"]) - torch.cat(batch.get("rollout_log_probs"))).exp()
        weights = ratios * (ratios <= 1.1) if options else ratios.clamp(max=2)
        return -reducer(weights * torch.cat(logits.log_probs) * torch.cat(batch["advantages"]))

    def trained(name, **more):
        run = job | options | {"out": tmp_path / name, "steps": 3, "lr": 1e-2, "sample_ahead": 1}
        steps = inphase.train(**run | more, reward=parity)
        return [step["train/grad_norm"] for step in steps]

    built_in = pytest.approx(trained("built-in"), rel=1e-3)
    assert trained("plain", loss_hook=plain) == built_in
    assert trained("correcting", loss_hook=correcting) == built_in
    assert trained("none", loss_hook=plain, correction="none") != built_in


@pytest.mark.parametrize(
    "options", [{}, {"sample_ahead": 1, "use_rollout_logprobs": True}], ids=str
)
def test_there_is_no_correction_where_none_is_due(job, options):
    assert "train/tis" not in inphase.train(**job, **options, reward=parity)[-1]


def test_a_generate_hook_need_not_keep_the_log_probabilities(job, tmp_path):
    async def forgets(args, sample, sampling_params):
        sample = await generate(args, sample, sampling_params)
        sample.rollout_log_probs = None
        return sample

    async def rewrites(args, sample, sampling_params):
        sample = await forgets(args, sample, sampling_params)
        sample.tokens[-1] = (sample.tokens[-1] + 1) % 200
        return sample

    def ratios(hook):
        run = job | {"out": tmp_path / hook.__name__, "sample_ahead": 1, "reward": parity}
        return [step["train/tis_abs"] for step in inphase.train(**run, generate_hook=hook)]

    assert ratios(forgets) == ratios(generate)
    with pytest.raises(InputError, match="has not set a sample's rollout_log_probs"):
        ratios(rewrites)


def test_a_run_that_was_saved_with_other_defaults_resumes_and_says_so(job, capsys):
    run = job | {"reward": parity, "kl_loss_coef": 0.1, "sample_ahead": 1}
    inphase.train(**run, kl_loss_type="k1", correction="none")
    assert len(inphase.train(**run | {"steps": 3})) == 3
    said = capsys.readouterr().err
    assert "--kl-loss-type was 'k1' and is now 'low_var_kl'" in said
    assert "--correction was 'none' and is now 'clip'" in said
