"""The effect of slime's and Miles's flags, against what they mean there."""

import json
import math
import re
import shlex
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import inphase
import pytest
import torch
from edge_support import (
    CONFIG,
    SHORT,
    VOCAB_SIZE,
    assistant,
    options_of_run,
    read_metrics,
    user,
    write_model_files,
    write_rows,
)
from engine_models import CONFIGS
from inphase import _engine
from safetensors.torch import load_file

SFT = """
--hf-checkpoint {model} --save {out} --prompt-data chats.jsonl --input-key messages --lr 1e-3
--rollout-function-path slime.rollout.sft_rollout.generate_rollout --loss-type sft_loss
"""
EXPERTS = {"model_type": "qwen3_5_moe_text", "num_experts": 16, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
EXPERTS |= {"num_attention_heads": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def chats(tmp_path):
    rows = [{"messages": [user(f"{n}?"), assistant("a" * n)]} for n in range(1, 9)]
    return write_rows(tmp_path / "chats.jsonl", rows)


@pytest.fixture
def dry(launch, cli, tmp_path):
    """Returns the settings that a dry run prints, and both of its streams."""

    def run(words, base=CONFIG, **config):
        shutil.rmtree("described", ignore_errors=True)
        folder = write_model_files(tmp_path / "described")
        (folder / "config.json").write_text(json.dumps(base | config))
        line = SHORT.format(model="described", out="run", data="rows.jsonl") + words
        _, out, errors = cli("train", "--dry-run", *shlex.split(line))
        lines = out.partition("\nSettings")[2].splitlines()[1:]
        return dict(line.strip().split(": ", 1) for line in lines), out + errors

    return run


def weights(folder):
    return torch.cat([x.flatten() for x in load_file(Path(folder, "model.safetensors")).values()])


def megatron_rate(update, warmup, decay, peak=1e-3, least=1e-4):
    if update <= warmup:
        return peak * update / warmup
    progress = min((update - warmup) / (decay - warmup), 1)
    return least + (peak - least) * (1 + math.cos(math.pi * progress)) / 2


@pytest.mark.parametrize(
    ("words", "warmup", "decay"),
    [("--lr-warmup-fraction 0.25", 3, 12), ("--lr-warmup-fraction 0.25 --lr-decay-iters 8", 2, 8)],
)
def test_the_schedule_is_megatrons(launch, chats, words, warmup, decay):
    batches = "--num-epoch 3 --rollout-batch-size 4 --global-batch-size 2"
    status, errors = launch(f"{SFT} {batches} --lr-decay-style cosine --min-lr 1e-4 {words}")
    assert status == 0, errors
    # Our warm-up runs one update ahead, and so wastes none on a rate of 0.
    expected = [megatron_rate(n + (n < warmup), warmup, decay) for n in range(12)]
    assert [step["train/lr-pg_0"] for step in read_metrics(Path("run"))] == pytest.approx(expected)


def test_a_custom_config_replaces_flags_and_no_option_of_ours(launch):
    config = {"lr": 0.25, "rollout_temperature": 0.5, "grpo_std_normalization": False}
    Path("config.yaml").write_text(json.dumps(config | {"rollout_shuffle": False, "max_turns": 3}))
    assert launch(SHORT + "--lr 1e-6 --rollout-shuffle --custom-config-path config.yaml")[0] == 0
    assert read_metrics(Path("run"))[0]["train/lr-pg_0"] == 0.25
    expected = {"temperature": 0.5, "std_normalization": False, "shuffle": False, "max_turns": 32}
    assert expected.items() <= options_of_run().items()


def test_save_hf_writes_each_saved_rollout(launch, chats, cli):
    line = SFT + "--num-rollout 3 --rollout-batch-size 2 --save-interval 2 "
    line += "--save-hf hf/{{rollout_id}}"
    assert launch(line)[0] == 0
    assert sorted(path.name for path in Path("hf").iterdir()) == ["1", "2"]
    assert cli("export", "run/checkpoints/step-000002", out="second")[0] == 0
    assert torch.equal(weights("hf/1"), weights("second"))
    assert torch.equal(weights("hf/2"), weights("run/model"))
    assert launch(line)[0] == 0
    status, errors = launch(line + " --save other")
    assert (status, "--save-hf would replace" in errors) == (2, True), errors


@pytest.mark.parametrize("folder", ["{model}", "run", "run/checkpoints/hf", "hf/{{step}}"])
def test_save_hf_replaces_nothing_else(launch, folder):
    status, errors = launch(SHORT + f"--save-hf {folder}")
    assert (status, "error: --save-hf" in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("name", "marker", "config", "doubt"),
    [
        ("described_torch_dist", "release", {}, ""),
        ("described_torch_dist", "19", {}, "saved by training"),
        ("described-SFT_torch_dist", "release", {}, "not named described_torch_dist"),
        ("described_torch_dist", None, {}, ""),
        ("absent", None, {}, "not named described_torch_dist"),
        ("absent", None, FP8, "not named described_torch_dist"),
        ("described_torch_dist", "release", FP8, ""),
    ],
)
def test_a_megatron_checkpoint_stands_for_the_model_only_if_it_is_its_copy(
    dry, name, marker, config, doubt
):
    if marker:
        Path(name).mkdir()
        Path(name, "latest_checkpointed_iteration.txt").write_text(marker)
    settings, text = dry(f"--ref-load {name} --use-opd --opd-teacher-load {name}", **config)
    assert doubt in text
    assert (settings.get("model"), settings.get("teacher")) == (None if doubt else "described",) * 2


@pytest.mark.parametrize(
    ("checkpoint", "conversion", "start"),
    [
        ("Big-Chat", "Big_chat", "Big-Chat"),
        ("Big-Chat-FP8", "Big-Chat", "Big-Chat"),
        ("Big-Chat-FP8", "Big-Chat-FP8", "Big-Chat-FP8"),
        ("Big-Chat", "Big-Chat-FP8", "Big-Chat-FP8"),
        ("Big-Chat-FP8", "Big", None),
    ],
)
def test_a_quantised_model_is_a_source_only_for_a_conversion_of_its_name(
    dry, tmp_path, checkpoint, conversion, start
):
    for name in ("Big-Chat", "Big-Chat-FP8"):
        (write_model_files(tmp_path / name) / "config.json").write_text(json.dumps(CONFIG | FP8))
    settings, text = dry(f"--hf-checkpoint {checkpoint} --ref-load {conversion}_torch_dist")
    assert settings.get("model") == start, text
    assert ("the widened weights of" if start else "may differ from --hf-checkpoint") in text


YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 2}
KIMI = {"model_type": "kimi_k2", "rope_parameters": None, "rope_scaling": YARN | {"beta_slow": 1}}
HALF_ROTARY = {"head_dim": 16, "rotary_dim": 8, "partial_rotary_factor": None}


@pytest.mark.parametrize(
    ("family", "changes", "right", "wrong"),
    [
        ("glm4-moe", {}, "--moe-router-score-function sigmoid", "--multi-latent-attention"),
        ("glm4-moe", {"use_qk_norm": False}, "--rope-type rope", "--qk-layernorm"),
        ("glm4-moe-lite", {}, "--multi-latent-attention", "--moe-router-score-function softmax"),
        ("glm-moe-dsa", {}, "--multi-latent-attention", "--rope-type yarn"),
        ("deepseek-v3", KIMI, "--multi-latent-attention --rope-type yarn", "--rope-type rope"),
        ("deepseek-v3", KIMI, "--beta-fast 2 --beta-slow 1", "--beta-fast 32"),
        ("deepseek-v3", KIMI, "--original-max-position-embeddings 64", "--beta-slow 2"),
        ("gpt-oss", {}, "--softmax-type learnable", "--softmax-type vanilla"),
        ("minimax-m2", HALF_ROTARY, "--rotary-percent 0.5", "--rotary-percent 1"),
        ("minimax-m2", {"intermediate_size": 48}, "--moe-ffn-hidden-size 48", "--kv-channels 3"),
    ],
)
def test_model_flags_are_checked_in_each_familys_terms(dry, family, changes, right, wrong):
    config = CONFIGS[family] | changes | {"vocab_size": VOCAB_SIZE}
    settings, text = dry(right, config)
    assert settings and "not checked" not in text, text
    assert f"{wrong} does not fit the model" in dry(wrong, config)[1]


def test_flags_without_effect_on_a_family_are_listed(dry):
    idle = "--kv-channels 3 --add-qkv-bias --no-position-embedding --enable-experimental"
    settings, text = dry(idle, CONFIGS["glm4-moe-lite"], vocab_size=VOCAB_SIZE)
    assert settings, text
    (listed,) = re.findall("not needed here: .*", text)
    assert all(name in listed for name in re.findall(r"--\S+", idle))
    windows = "--window-size 8,0 --window-attn-skip-freq 2"
    _, text = dry(windows, CONFIGS["gpt-oss"], vocab_size=VOCAB_SIZE)
    assert "without effect: --window-size, --window-attn-skip-freq" in text
    assert "each expert has both factors to itself" in dry("--experts-shared-outer-loras")[1]


@pytest.mark.parametrize("name", ["ref-load", "load"])
@pytest.mark.parametrize(("marker", "start"), [("release", "base"), ("19", None)])
def test_a_conversion_stands_for_the_folder_of_its_name(dry, tmp_path, name, marker, start):
    write_model_files(tmp_path / "base")
    Path("base_torch_dist").mkdir()
    Path("base_torch_dist/latest_checkpointed_iteration.txt").write_text(marker)
    settings, text = dry(f"--{name} base_torch_dist", quantization_config={"quant_method": "fp8"})
    assert settings.get("model") == start, text


@pytest.mark.parametrize(
    ("words", "trained"),
    [
        ("only-train-params-name-list mlp.experts", r"mlp\.experts"),
        (r"only-train-params-name-list 'layers\.1\.' router", r"layers\.1\.|mlp\.gate\."),
        ("only-train-params-name-list linear_qkv", r"[qkv]_proj|layers\.1\.input_layernorm"),
        ("only-train-params-name-list self_attention", "self_attn|linear_attn|input_layernorm"),
        ("freeze-params-name-list embedding shared_experts", "^(?!.*(embed_tokens|shared_expert))"),
        ("only-train-params-name-list self_attn --train-backend fsdp", "self_attn"),
    ],
)
def test_name_lists_are_read_with_megatrons_names(dry, words, trained):
    settings, text = dry(f"--{words}", **EXPERTS)
    assert "model" in settings, text
    is_only = "train_only" in settings
    patterns = json.loads(settings["train_only" if is_only else "freeze"])
    for name in _engine.tensor_names("described", False):
        is_named = any(fnmatchcase(f".{name}.", f"*.{each}.*") for each in patterns)
        assert (is_named == is_only) == bool(re.search(trained, name)), name


def test_flags_of_rows_stops_and_the_reference_become_ours(dry):
    row = {"question": "Q", "answer": "A", "extra": {"a": 1}, "fns": [{"name": "add"}]}
    write_rows(Path("named.jsonl"), [row])
    settings, text = dry(
        "--metadata-key extra --rollout-stop '</a>' '</think>' 'b, c' --ref-update-interval 5 "
        "--no-load-optim --finetune --sgd-momentum 0.9 --eval-tool-key fns "
        "--eval-prompt-data held rows.jsonl --custom-config-path "
        + str(write_rows(Path("config.yaml"), [{"prompt_data": "named.jsonl"}]))
    )
    expected = {"metadata_key": "extra", "stop": '["</a>", "b, c"]', "stop_token_ids": "[4]"}
    assert (expected | {"ref_update_every": "5"}).items() <= settings.items(), text
    assert json.loads(settings["eval_sets"])["held"]["tool_key"] == "fns"


def test_flags_that_outrank_others(dry):
    settings, text = dry(
        "--lr-warmup-fraction 0.9 --lr-warmup-iters 128 "
        "--global-batch-size 1 --use-dynamic-global-batch-size"
    )
    assert settings["warmup_fraction"] == "0.9" and "--lr-warmup-iters has no effect" in text
    assert not {"warmup_steps", "updates_per_step"} & settings.keys()


def test_the_first_spelling_of_masked_importance_sampling(dry):
    config = {"mis_level": "sequence", "mis_mode": "mask", "mis_lower_bound": 0.25}
    write_rows(Path("mis.yaml"), [config | {"mis_upper_bound": 3, "mis_veto_threshold": 1e-4}])
    words = "--use-tis --custom-config-path mis.yaml "
    words += "--custom-tis-function-path mis.compute_mis_weights_with_cp "
    expected = {"correction": "mask", "correction_level": "sequence", "correction_low": "0.25"}
    expected |= {"correction_high": "3.0", "veto_below": "0.0001"}
    assert expected.items() <= dry(words)[0].items()
    assert "mis_mode in --custom-config-path contradicts" in dry(words + "--tis-mode clip")[1]
    assert "drops the KL and entropy terms too" in dry(words + "--entropy-coef 0.1")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "does not see the sampler's rounding"),
        ("--use-tis", "without effect in this run: --score-centering"),
        ("--use-tis --fully-async", "needs the weights that sampled"),
        ("--use-tis --rollout-top-p 0.9", "does not go with --top-p"),
        ("--use-tis --pg-loss-type ppo", "needs --pg-loss-type reinforce"),
        ("--use-tis --advantage-estimator gspo", "would replace the loss"),
        ("--use-tis --correction-level sequence", "only token by token"),
    ],
)
def test_score_centering_says_what_it_cannot_do(dry, words, message):
    assert message in dry(f"--use-score-centering {words}")[1]


def test_an_earlier_scripts_save_can_be_the_teacher(dry, sft):
    inphase.train(**sft)
    words = f"--use-opd --opd-teacher-load {sft['out']}"
    assert dry(words)[0]["teacher"] == str(sft["out"] / "model")
    shutil.rmtree(sft["out"] / "model")
    assert "is an unfinished run" in dry(words)[1]


def test_a_load_that_cannot_be_read_is_not_passed_over(dry, tmp_path):
    (tmp_path / "step-000004").mkdir()
    (tmp_path / "step-000004/state.json").touch()
    _, text = dry("--load step-000004 --rm-type nope")
    assert "2 problems" in text and "--load step-000004 would" in text and "--rm-type nope" in text
    assert "--load modle does not exist, so the run starts anew" in dry("--load modle")[1]


def test_beside_another_start_ref_load_stays_the_reference(dry, model_dir):
    settings, _ = dry(f"--load {model_dir} --ref-load described --use-kl-loss --kl-loss-coef 0.1")
    assert (settings["model"], settings["reference"]) == (str(model_dir), "described")


def test_a_hugging_face_folder_outranks_a_quantised_checkpoint(dry, model_dir):
    for name in ("ref-load", "load"):
        settings, text = dry(f"--{name} {model_dir}", quantization_config={"quant_method": "fp8"})
        assert (settings["model"], settings["out"]) == (str(model_dir), str(Path("run").absolute()))
        assert "add --quantization fp8" in text


@pytest.mark.parametrize(
    ("words", "layout"),
    [
        (
            "4 --expert-model-parallel-size 8 --expert-tensor-parallel-size 1",
            "2 with --tp 4 --ep 8",
        ),
        ("2 --expert-model-parallel-size 4", "4 with --tp 2 --ep 8"),
        ("2 --sequence-parallel --deterministic-mode", "8 with --fsdp"),
        ("1 --train-backend fsdp", "8 with --fsdp"),
    ],
)
def test_a_layout_takes_the_gpus_that_the_script_asks_for(dry, words, layout):
    gpus = "--actor-num-nodes 2 --actor-num-gpus-per-node 4"
    assert (
        f"8 ranks: DP {layout}\n"
        in dry(f"{gpus} --tensor-model-parallel-size {words}", **EXPERTS)[1]
    )


def test_all_refusals_are_listed_at_once(dry):
    _, text = dry(
        "--fp16 --no-such-flag 1 --num-layers 3 --hidden-size 5 --colocate --num-epoch x "
        "--rollout-top-p --lora-dropout 0.1 --actor-num-gpus-per-node 3 --context-parallel-size 2 "
        "--opd-log-prob-top-k 4 --opd-top-k-strategy union",
        **EXPERTS,
    )
    parts = ["9 problems", "--fp16", "unknown option --no-such-flag", "--num-layers 3", "union"]
    parts += ["--hidden-size 5", "--num-epoch must", "--rollout-top-p takes", "--lora-dropout 0.1"]
    parts += ["ask for 3 GPUs, but --cp 2 needs a multiple of 2"]
    assert [part for part in parts if part not in text] == []


def test_the_dry_run_prints_settings_and_precision_but_no_secret(dry, monkeypatch, serve):
    monkeypatch.setenv("WANDB_API_KEY", "")
    url = serve(lambda request: (404, b"there is no such page"))
    settings, text = dry(
        "--actor-num-nodes 1 --fp8-format e4m3 --fp8-recipe blockwise --exp-avg-dtype fp32 "
        f"--rm-type remote_rm --rm-url {url}/hush --wandb-key hush --dump-details x "
        "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async "
        "--rollout-stop '</think>' --update-weight-transfer-mode p2p"
    )
    assert (
        "Precision: weights and activations in bfloat16; linear layers rounded to fp8, "
        "for sampling and training alike; master weights and gradients in float32; "
        "AdamW's moments in float32."
    ) in text
    expected = {"sample_ahead": "1", "correction": "clip", "stop_token_ids": "[4]", "lr": "1e-06"}
    assert expected.items() <= settings.items()
    assert "hush" not in text
    assert "metrics and replies: --dump-details\n" in text


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("all-linear", "q k v o gate up down"),
        ("linear_qkv,linear_fc1 --exclude-modules k_proj", "q v gate up"),
    ],
)
def test_lora_targets_are_miless(launch, words, expected):
    status, errors = launch(SHORT + f"--lora-rank 4 --lora-dropout 0.0 --target-modules {words}")
    assert status == 0, errors
    adapted = {name.split(".")[-3] for name in load_file("run/adapter/adapter_model.safetensors")}
    assert adapted == {f"{name}_proj" for name in expected.split()}
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["lora_alpha"] == 16


def test_the_top_k_term_has_miless_value_on_average(launch, model_dir, make_model):
    teacher, samples, k = make_model(seed=1), 2048, 100
    write_rows(Path("ids.jsonl"), [{"input_ids": [20, 30]}])
    status, errors = launch(
        f"--hf-checkpoint {{model}} --save run --prompt-data ids.jsonl --num-rollout 1 "
        f"--rollout-batch-size 1 --n-samples-per-prompt {samples} --rollout-max-response-len 1 "
        f"--rm-type random --use-opd --opd-teacher-load {teacher} --opd-log-prob-top-k {k}"
    )
    assert status == 0, errors
    rows = [[20, 30, token] for token in range(VOCAB_SIZE)]
    ours, theirs = (
        torch.tensor([row[-1] for row in inphase.load(folder).logprobs(rows)], dtype=torch.double)
        for folder in (model_dir, teacher)
    )
    top = ours.topk(k).indices
    expected = (ours[top].softmax(0) * (ours - theirs)[top]).sum()
    square = (ours[top].softmax(0) * (ours - theirs)[top] ** 2).sum() / ours[top].exp().sum()
    error = 4 * ((square - expected**2) / samples).sqrt()
    (step,) = read_metrics(Path("run"))
    assert abs(step["train/opd_reverse_kl"] - expected) < error
    assert (
        abs((ours.exp() * (ours - theirs)).sum() - expected) > 2 * error
    )  # the whole KL is not it
    assert step["rollout/raw_reward"] == pytest.approx(0.5, abs=0.05)


def test_each_row_goes_to_its_own_teacher(launch, serve):
    asked = {"code": [], "default": []}

    def teacher(name):
        def answer(request):
            asked[name].append(request["input_ids"][0])
            scores = [[-1.0, id, None] for id in request["input_ids"]]
            return 200, {"meta_info": {"input_token_logprobs": scores}}

        return f"{name}={serve(answer)}/generate"

    tags = [{"topic": "code"}, {"topic": "art"}, {}]
    write_rows(
        Path("ids.jsonl"), [{"input_ids": [20 + n], "metadata": x} for n, x in enumerate(tags)]
    )
    stock = "miles.rollout.on_policy_distillation"
    status, errors = launch(
        "--hf-checkpoint {model} --save run --prompt-data ids.jsonl --num-rollout 1 --use-opd "
        f"--rollout-batch-size 3 --rollout-max-response-len 2 --custom-rm-path {stock}.reward_func "
        f"--custom-reward-post-process-path {stock}.post_process_rewards --opd-teacher-key topic "
        f"--opd-teacher-urls {teacher('code')} {teacher('default')}"
    )
    assert status == 0, errors
    assert {name: sorted(ids) for name, ids in asked.items()} == {"code": [20], "default": [21, 22]}


def test_a_held_out_sets_metadata_reaches_the_custom_reward(launch):
    Path("tagged_reward.py").write_text(
        "def reward(args, sample):\n"
        "    return sample.metadata.get('bonus', 0) + (sample.metadata.get('rm_type') == 'dapo')"
    )
    held_out = {"path": "rows.jsonl", "rm_type": "dapo", "metadata_overrides": {"bonus": 4}}
    Path("eval.yaml").write_text(json.dumps({"eval": {"datasets": {"a": held_out}}}))
    assert launch(SHORT + "--eval-config eval.yaml --custom-rm-path tagged_reward.reward")[0] == 0
    (step,) = read_metrics(Path("run"))
    assert (step["eval/a"], step["rollout/raw_reward"]) == (5, 0)
