"""State in the host's memory gives the bits of a run that offloads nothing."""

import json

import inphase
import pytest
import torch
from inphase import InputError
from parallel_checks import read_whole
from parallel_ranks import Ranks, train

ALL = {"optimizer": 1, "gradients": 1, "reference": 1}
SOME = {"optimizer": 0.6, "gradients": 0.4, "reference": 0.5}


def differing(first, second, step, stems=("weights", "optimizer")):
    names = []
    for stem in stems:
        actual, expected = (read_whole(out, step, stem) for out in (first, second))
        assert actual.keys() == expected.keys()
        names += [name for name in expected if not torch.equal(actual[name], expected[name])]
    return names


@pytest.mark.mostly_slow(quick=2)
@pytest.mark.parametrize(
    ("job", "shares", "more"),
    [
        ("wide", ALL, {}),
        ("wide recompute", SOME, {"moment_dtype": "float32"}),
        ("wide", {"gradients": 1}, {"optimizer": "sgd"}),
        ("wide muon", ALL, {}),
        ("wide grpo", SOME, {"ref_update_every": 2}),
        ("wide grpo", ALL, {"quantization": "fp8"}),
        ("wide grpo ppo", ALL, {}),
        ("wide grpo lora", ALL, {"ref_update_every": 1}),
        ("wide-moe-without-ties", SOME, {}),
    ],
    ids=str,
)
def test_a_run_has_the_same_bits_and_resumes(jobs, tmp_path, job, shares, more):
    options = jobs.options(job) | {"dtype": "bfloat16", "exact": True, "adam_beta1": 0.9} | more
    plain = inphase.train(**options, out=tmp_path / "plain", host_shares={})
    for steps in (2, 3):
        offloaded = inphase.train(
            **options | {"steps": steps}, out=tmp_path / "host", host_shares=shares
        )
    stems = ["weights"] if more.get("optimizer") == "sgd" else ["weights", "optimizer"]
    assert differing(tmp_path / "host", tmp_path / "plain", 3, stems) == []
    assert [step["train/loss"] for step in offloaded] == [step["train/loss"] for step in plain]


@pytest.mark.gpu
def test_tensors_of_several_pieces_have_the_same_bits_in_less_memory(tmp_path):
    config = {"model_type": "llama", "vocab_size": 272, "num_hidden_layers": 6}
    config |= {"hidden_size": 1024, "intermediate_size": 17_408, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    results = []
    for shares in ({}, ALL):
        torch.cuda.reset_peak_memory_stats()
        trainer = inphase.Trainer(
            tmp_path, random_weights=True, exact=True, microbatch_tokens=64, host_shares=shares
        )
        rows = [{"input_ids": [(7 * n + row) % 272 for n in range(60)]} for row in range(3)]
        norms = []
        for _ in range(3):
            trainer.forward_backward(rows)
            trainer.forward_backward(rows[:1])
            norms.append(trainer.optim_step(lr=1e-4).grad_norm)
        logprobs = trainer.forward(rows).logprobs
        results.append((norms, logprobs, torch.cuda.max_memory_allocated()))
        del trainer
    (norms, logprobs, peak), (host_norms, host_logprobs, host_peak) = results
    assert host_norms == pytest.approx(norms, rel=1e-12)
    assert host_logprobs == logprobs
    assert host_peak < 0.6 * peak


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"fsdp": True}], ids=str)
def test_two_ranks_offload_their_shards(jobs, tmp_path, layout):
    options = jobs.options("wide grpo") | {"dtype": "bfloat16", "exact": True} | layout
    options |= {"ref_update_every": 1, "steps": 2}
    for name, shares in ("plain", {}), ("host", {"optimizer": 1, "reference": 1}):
        train(2, options | {"out": tmp_path / name, "host_shares": shares})
    assert differing(tmp_path / "host", tmp_path / "plain", 2) == []


@pytest.mark.slow
def test_two_ranks_refuse_to_offload_gradients(jobs, tmp_path):
    options = jobs.options("wide") | {"out": tmp_path / "run", "host_shares": ALL}
    with Ranks(2, options) as ranks:
        assert all("only on one rank" in str(each) for each in ranks.outcomes())


@pytest.mark.parametrize("shares", [{"moments": 1}, {"optimizer": 1.5}, {"gradients": "all"}])
def test_a_bad_share_is_refused(jobs, tmp_path, shares):
    with pytest.raises(InputError, match="--host-shares takes numbers from 0 to 1 for reference"):
        inphase.train(**jobs.options("wide"), out=tmp_path / "run", host_shares=shares)
