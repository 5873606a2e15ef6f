"""What a run chooses so that it fits, and what it refuses before loading."""

import itertools
import json
import re

import inphase
import pytest
from inphase import InputError, _engine
from inphase.cli.bench import SHAPES
from inphase.cli.planning import candidates
from inphase.config.plan_options import plan_options
from inphase.planning import machine
from inphase.planning.advice import describe, why_no_fit

GIB = 2**30


@pytest.fixture
def plan(tmp_path):
    def make(shape, **options):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES.get(shape, shape)))
        given = {"model": str(tmp_path), "gpus": 1, "batch_size": 16, **options}
        return candidates(plan_options(None, given))[0]

    return make


def test_a_small_model_offloads_nothing(plan):
    found = plan("qwen3.5-0.8b")
    assert found.fits
    assert found.step.options.host_shares == {}
    assert found.memory.recomputed_share == 0


def test_the_9b_offloads_and_recomputes_nothing(plan):
    found = plan("qwen3.5-9b")
    assert found.fits
    assert found.step.options.host_shares["optimizer"] == 1
    assert found.memory.recomputed_share == 0
    assert found.memory.peak / GIB == pytest.approx(75.4, rel=0.01)  # as measured
    assert "GiB of the optimizer's state" in describe(found)


RL_STEP = {"algorithm": "grpo", "batch_size": 32, "prompt_tokens": 256, "reply_tokens": 544}
RL_STEP |= {"max_new_tokens": 1024}


@pytest.mark.parametrize(
    ("shape", "options", "peak_gib"),
    [
        ("qwen3.5-4b", RL_STEP, 74.9),
        ("qwen3.5-9b", {}, 75.4),
        ("qwen3.5-9b", RL_STEP, 75.4),
        ("qwen3-14b", {"batch_size": 64}, 73.6),
        ("qwen3.5-35b-a3b", RL_STEP | {"lora_rank": 16, "quantization": "int4-experts"}, 72.5),
        ("qwen3.5-35b-a3b", RL_STEP | {"lora_rank": 16, "quantization": "fp8"}, 73.7),
    ],
)
def test_the_largest_models_peaks_are_those_of_an_h100(plan, shape, options, peak_gib):
    found = plan(shape, **options, gpu_gib=78.5)
    assert found.fits
    assert found.memory.expected_peak / GIB == pytest.approx(peak_gib, rel=0.03)


def test_the_14b_shares_its_gradients_between_gpu_and_host(plan):
    found = plan("qwen3-14b", batch_size=64)
    assert found.fits
    assert found.step.options.host_shares["optimizer"] == 1
    assert 0 < found.step.options.host_shares["gradients"] < 1
    assert not plan("qwen3-14b", batch_size=64, host_gib=64).fits


def test_the_reference_is_the_first_to_go(plan):
    found = plan("qwen3.5-9b", algorithm="grpo", kl_loss_coef=0.1, max_new_tokens=1024)
    assert found.fits
    assert found.step.options.host_shares["reference"] == 1


def test_the_optimizers_state_makes_room_for_whole_groups_where_its_traffic_hides(plan):
    found = plan("qwen3.5-4b", **RL_STEP)
    assert list(found.step.options.host_shares) == ["optimizer"]
    assert found.step.prompt_copies == 1
    assert found.memory.recomputed_share == 0
    on_gpu = plan("qwen3.5-4b", **RL_STEP, microbatch_tokens=9216, gpu_gib=140)
    assert found.seconds.training == pytest.approx(on_gpu.seconds.training, rel=0.005)

    # A cache that takes all the memory leaves the state no room to stay in.
    step = RL_STEP | {"batch_size": 128, "microbatch_tokens": 9216}
    step |= {"host_shares": found.step.options.host_shares}
    roomy, crowded = (plan("qwen3.5-4b", **step, max_sequences=most) for most in (256, 1024))
    assert crowded.seconds.training > roomy.seconds.training + 0.3


def test_a_microbatch_of_equal_rows_holds_whole_ones(plan):
    sizes = (4096, 6000, 8191)
    peaks = {plan("qwen3.5-0.8b", microbatch_tokens=size).memory.peak for size in sizes}
    assert len(peaks) == 1


@pytest.mark.parametrize(("size", "copies"), [(8448, 1), (8447, 2), (3500, 3), (1024, 8)])
def test_a_prompt_counts_once_for_each_microbatch_of_its_group(plan, size, copies):
    step = {"algorithm": "grpo", "prompt_tokens": 256, "max_new_tokens": 1024}
    found = plan("qwen3.5-0.8b", **step, reply_tokens=1024, microbatch_tokens=size)
    assert found.step.rows == 16 * (copies * 256 + 8 * 1024)


def test_the_host_is_used_to_its_last_gib_and_more_of_it_is_never_much_slower(plan):
    assert plan("qwen3.5-9b", host_gib=30).fits
    seconds = [plan("qwen3.5-9b", gpu_gib=39, host_gib=gib).seconds.total for gib in (72, 80, 116)]
    assert max(seconds[1:]) < 1.02 * seconds[0]


def test_a_near_miss_names_the_margin_and_the_host_that_would_do(plan):
    small = plan("qwen3-14b", host_gib=96)
    given = small.with_options(microbatch_tokens=None, host_shares=None).step
    reason = why_no_fit(given, small)
    assert "which has 79.0 free and 75.8 after the allocator's gaps" in reason
    assert "with 101 GiB to spare on the host" in reason
    assert plan("qwen3-14b", host_gib=101).fits


@pytest.mark.parametrize(("algorithm", "tokens"), [("dpo", 8048), ("kto", 5048), ("sft", 5048)])
def test_replies_count_in_a_row_that_is_not_sampled(plan, algorithm, tokens):
    found = plan("qwen3.5-0.8b", algorithm=algorithm, prompt_tokens=2048, reply_tokens=3000)
    assert found.step.work.prompt_tokens == found.step.work.longest == tokens


def test_given_options_stay(plan):
    assert plan("qwen3.5-9b", microbatch_tokens=12_000).step.options.microbatch_tokens == 12_000
    found = plan("qwen3.5-9b", host_shares={})
    assert not found.fits
    assert found.memory.on_host == 0


@pytest.mark.parametrize("shape", ["qwen3.5-4b", "qwen3.5-9b", "qwen3-14b"])
def test_more_memory_is_never_much_slower(plan, shape):
    plans = [plan(shape, gpu_gib=gib, host_gib=200) for gib in (24, 40, 48, 60, 79, 94, 140)]
    assert [each.fits for each in plans] == sorted(each.fits for each in plans)
    seconds = [each.seconds.total for each in plans if each.fits]
    assert all(later < 1.02 * first for first, later in itertools.pairwise(seconds))


def test_a_run_says_what_it_chose(plan, monkeypatch, capsys):
    found = plan("qwen3.5-9b", **RL_STEP, gpu_gib=60)
    monkeypatch.setattr(machine, "_hardware", lambda *_: found.hardware)
    chosen = machine.plan_here(found.with_options(microbatch_tokens=None, host_shares=None).step)
    said, memory = capsys.readouterr().err, chosen.memory
    assert f"microbatches of {chosen.step.options.microbatch_tokens:,} tokens" in said
    assert f"{memory.recomputed_share:.0%} of the blocks recomputed" in said
    assert f"a cache of up to {memory.sampling.cache / GIB:.1f} GiB" in said
    assert f"{memory.host_parts['optimizer'] / GIB:.1f} GiB of the optimizer's state" in said


def test_what_cannot_fit_is_refused_with_what_would(plan, monkeypatch):
    small = plan("qwen3-14b", gpu_gib=48, host_gib=40)
    monkeypatch.setattr(machine, "_hardware", lambda *_: small.hardware)
    given = small.with_options(microbatch_tokens=None, host_shares=None).step
    ways = "It would fit with --lora-rank 16, or on 2 such GPUs with --tp 2 --sp$"
    with pytest.raises(InputError, match=f"which has 48.0 free, even with .* on the host. {ways}"):
        machine.plan_here(given)
    assert plan("qwen3-14b", gpu_gib=48, host_gib=40, gpus=2, tp=2).fits


@pytest.mark.parametrize(
    ("shape", "options", "advice"),
    [
        ("qwen3.5-35b-a3b", {"lora_rank": 16, "gpu_gib": 60}, "fit with --quantization fp8, or on"),
        ("qwen3.5-35b-a3b", {"gpu_gib": 40}, "fit with --lora-rank 16 --quantization int4, or on"),
        ("qwen3.5-9b", {"host_shares": {}}, "fit without --host-shares, or"),
        ("qwen3.5-9b", {"optimizer_on_host": True, "host_gib": 10}, "the host, which has 10.0"),
        ("qwen3-14b", {"gpus": 8, "tp": 1, "pp": 1, "fsdp": False, "gpu_gib": 60}, "with --fsdp$"),
        ("qwen3.5-9b", {"device": "cpu"}, "fit with --device cuda, or"),
    ],
)
def test_the_advice_names_the_least_change_that_fits(plan, shape, options, advice):
    found = plan(shape, **options)
    assert not found.fits
    given = found.with_options(microbatch_tokens=None, host_shares=options.get("host_shares"))
    assert re.search(advice, why_no_fit(given.step, found))


def test_a_reply_limit_that_may_never_be_reached_refuses_nothing(plan, monkeypatch, capsys):
    found = plan("qwen3.5-9b", algorithm="grpo", max_new_tokens=250_000, host_gib=60)
    monkeypatch.setattr(machine, "_hardware", lambda *_: found.hardware)
    assert not machine.plan_here(found.step).fits
    assert "memory may run out" in capsys.readouterr().err


def test_a_model_too_large_for_a_cpu_is_refused_before_it_loads(sft, make_model):
    model = make_model()
    config = json.loads((model / "config.json").read_text())
    wide = {"hidden_size": 8192, "intermediate_size": 2**23}
    (model / "config.json").write_text(json.dumps(config | wide))
    (model / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"state take \d+\.\d GiB, and this machine has"):
        inphase.train(**sft | {"model": model}, random_weights=True)


@pytest.mark.parametrize(
    ("group", "files", "gib"),
    [
        ("", {}, 100),
        ("0::/", {"memory.max": "max"}, 100),
        (
            "0::/slurm/job/step",
            {
                "slurm/job/memory.max": 40 * GIB,
                "slurm/job/memory.current": 15 * GIB,
                "slurm/job/memory.stat": f"anon 1\ninactive_file {4 * GIB}\nactive_file {GIB}",
                "slurm/job/step/memory.max": "max",
            },
            30,
        ),
        (
            "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
            {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.usage_in_bytes": GIB},
            7,
        ),
    ],
)
def test_a_control_group_limits_the_hosts_memory(tmp_path, group, files, gib):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    texts |= {
        "proc/self/cgroup": group,
        "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {100 << 20} kB",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert _engine.available_host_bytes(str(tmp_path)) == gib * GIB
