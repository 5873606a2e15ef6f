"""Launch scripts and hook files that were written for slime."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
from edge_support import SHORT, options_of_run, read_metrics
from inphase import InputError, Sample
from inphase.config.recipe import TrainCommandOptions
from inphase.config.schema import options_of
from inphase.rewards import graders
from inphase.slime.flags import FLAGS, SHARED_OPTIONS
from inphase.slime.rules import Renamed, Sets
from inphase.slime.stock import SingletonMeta, async_rm, compute_score

REWARD = """
from slime.utils.types import Sample

async def reward(args, sample: Sample, **kwargs):
    assert sample.status in (Sample.Status.COMPLETED, Sample.Status.TRUNCATED)
    assert sample.prompt.endswith("assistant\\n") and args.n_samples_per_prompt == 4
    return (len(sample.response) + sample.tokens[-1] + int(sample.label)) % 2
"""
SCRIPT = """
--actor-num-nodes 1 --actor-num-gpus-per-node 8 --colocate
--swiglu --num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 2
--group-query-attention --num-query-groups 1 --kv-channels 16 --vocab-size 288
--normalization RMSNorm --norm-epsilon 1e-6 --rotary-base 10000 --qk-layernorm
--hf-checkpoint {model} --ref-load {model}_torch_dist --load {out} --save {out} --save-interval 20
--prompt-data {data} --input-key question --label-key answer --apply-chat-template --rollout-shuffle
--rm-type deepscaler --custom-rm-path slime_reward.reward
--num-rollout 2 --rollout-batch-size 2 --n-samples-per-prompt 4
--global-batch-size 4 --num-steps-per-rollout 2
--rollout-max-response-len 6 --rollout-temperature 0.8 --over-sampling-batch-size 4
--dynamic-sampling-filter-path
    slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
--eval-interval 1 --eval-prompt-data aime {data} amc {data}
--n-samples-per-eval-prompt 2 --eval-max-response-len 3 --eval-top-p 0.7
--advantage-estimator grpo --eps-clip 0.2 --eps-clip-high 0.28
--use-kl-loss --kl-loss-coef 0.01 --kl-loss-type low_var_kl --kl-coef 0.00 --entropy-coef 0.00
--use-tis --calculate-per-token-loss
--optimizer adam --lr 1e-4 --lr-decay-style constant
--weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98 --clip-grad 1
--optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer
--rollout-num-gpus 8 --rollout-num-gpus-per-engine 2
--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --expert-model-parallel-size 1
--context-parallel-size 1 --expert-tensor-parallel-size 1 --sequence-parallel
--recompute-granularity full --recompute-method uniform --recompute-num-layers 1
--use-dynamic-batch-size --max-tokens-per-gpu 9216 --micro-batch-size 1 --balance-data
--attention-dropout 0.0 --hidden-dropout 0.0
--accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend flash
--sglang-mem-fraction-static 0.7 --sglang-cuda-graph-bs 1 2 4
"""


def test_a_whole_script_trains_unchanged(launch, tmp_path):
    (tmp_path / "slime_reward.py").write_text(REWARD)
    status, errors = launch(SCRIPT)
    assert status == 0, errors
    (unneeded,) = [line for line in errors.splitlines() if line.startswith("not needed here")]
    assert all(name in unneeded for name in ("--colocate", "--ref-load", "--sglang-mem-fraction"))
    expected = {"updates_per_step": 2, "group_size": 4, "over_sampling": 4, "temperature": 0.8}
    expected |= {"correction": "clip", "loss_mean": "token", "kl_loss_coef": 0.01, "seed": 42}
    expected |= {"optimizer_on_host": True, "eps_clip_high": 0.28, "eval_temperature": 0.8}
    assert expected.items() <= options_of_run().items()
    steps = read_metrics(tmp_path / "run")
    assert [(step["rollout/zero_std/ratio"], step["train/grad_norm"] > 0) for step in steps] == [
        (0, True)
    ] * 2
    assert steps[-1].keys() >= {"eval/aime", "eval/amc-pass@2", "train/tis", "train/kl_loss"}
    assert steps[-1]["eval/aime-response_len"] <= 3


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", {"apply_chat_template": False, "shuffle": False, "lr_schedule": "linear"}),
        ("", {"add_bos": False}),
        ("--kl-loss-coef 0.5", {"kl_loss_coef": 0}),
        ("--use-opsm", {"opsm_delta": 1e-4}),
        ("--rm-type math", {"reward": "slime-math"}),
        ("--rm-type=boxed_math --rollout-top-k -1", {"reward": "boxed_slime-math", "top_k": 0}),
        ("--advantage-estimator ppo --lambd 0.9", {"gae_lambda": 0.9, "whiten_advantages": False}),
        (
            "--advantage-estimator reinforce_plus_plus_baseline --normalize-advantages",
            {"algorithm": "reinforce++-baseline", "whiten_advantages": True},
        ),
        ("--global-batch-size 2 --lr-warmup-iters 6", {"updates_per_step": 4, "warmup_steps": 2}),
        (
            "--use-tis --custom-tis-function-path a.icepop_function --tis-clip-low 0.5",
            {"correction": "mask", "correction_low": 0.5, "correction_high": 2},
        ),
        ("--use-opd --opd-type megatron --opd-teacher-load {model}", {"algorithm": "grpo"}),
        (
            "--partial-rollout --over-sampling-batch-size 3 --num-rollout 2 "
            "--buffer-filter-path slime.rollout.data_source.pop_first",
            {"partial_rollout": True, "correction": "clip"},
        ),
        ("--fully-async --max-weight-staleness 2", {"sample_ahead": 1, "max_staleness": 2}),
        ("--true-on-policy-mode", {"exact": True}),
        (
            "--use-score-centering --score-centering-top-k 8 --use-tis --num-steps-per-rollout 2",
            {"score_centering": True, "score_centering_top_k": 8, "pg_loss_type": "reinforce"},
        ),
    ],
)
@pytest.mark.mostly_slow(quick=4)
def test_translations(launch, words, expected):
    status, errors = launch(SHORT + words)
    assert status == 0, errors
    assert expected.items() <= options_of_run().items()


def test_a_repeated_flag_loses_nothing_silently(launch):
    status, errors = launch(SHORT + "--rm-type dapo")
    assert status == 0 and "--rm-type is given twice" in errors
    status, errors = launch(SHORT + "--prompt-data other.jsonl")
    assert status == 2 and "--prompt-data is given twice" in errors


def test_the_settings_of_masked_importance_sampling(launch, tmp_path):
    config = {"use_tis": True, "use_rs": True, "tis_mode": "truncate", "tis_upper_bound": 4}
    config |= {"rs_level": "geometric", "rs_veto_threshold": 1e-4, "tis_batch_normalize": True}
    (tmp_path / "mis.yaml").write_text(json.dumps(config))
    words = "--custom-config-path mis.yaml --custom-tis-function-path a.compute_mis_weights_with_cp"
    assert launch(SHORT + words)[0] == 0
    expected = {"correction": "clip", "correction_high": 4, "correction_normalize": True}
    expected |= {"reject": "geometric", "reject_low": 0.25, "reject_high": 4, "veto_below": 1e-4}
    assert expected.items() <= options_of_run().items()


def test_an_eval_config(launch, tmp_path):
    listed = [{"name": "a", "path": "rows.jsonl", "rm_type": "dapo", "max_response_len": 2}]
    config = {"eval": {"defaults": {"n_samples_per_eval_prompt": 2}, "datasets": listed}}
    (tmp_path / "eval.yaml").write_text(json.dumps(config))
    assert launch(SHORT + "--eval-config eval.yaml")[0] == 0
    (step,) = read_metrics(tmp_path / "run")
    assert (step["eval/a"], step["eval/a-pass@2"], step["eval/a-response_len"]) == (-1, 0, 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--num-layers 3", "--num-layers 3 does not fit the model"),
        ("--rotary-base 1000000", "has rope_theta 10000"),
        ("--untie-embeddings-and-output-weights", "describes a model without that"),
        ("--num-experts 8", "--num-experts 8 does not fit"),
        ("--moe-router-topk 4", "--moe-router-topk 4 does not fit"),
        ("--use-rope-scaling", "describes a model without that"),
        ("--rotary-scaling-factor 8", "--rotary-scaling-factor 8 does not fit"),
        ("--hidden-dropout 0.1", "--hidden-dropout 0.1 would change the result"),
        ("--fp16", "--fp16 would change the result"),
        ("--optimizer sgd", "--sgd-momentum 0.9 would change the result"),
        ("--critic-load elsewhere", "the critic starts from the policy's folder"),
        ("--freeze-params-name-list q_proj", "q_proj matches no parameter"),
        ("--freeze-params-name-list (", "is no regular expression"),
        ("--freeze-params-name-list a --only-train-params-name-list b", "give only one of"),
        ("--metadata-key extra", 'names "extra", which no row has'),
        ("--rm-type ifbench", "ifbench needs a list as metadata.instruction_id_list"),
        ("--rollout-function-path my.rollout", "--custom-generate-function-path"),
        ("--global-batch-size 3", "does not divide the 8 samples"),
        ("--group-size 2", "--n-samples-per-prompt contradicts --group-size"),
        ("--num-rollout many", "--num-rollout must be"),
        ("--use-rollout-routing-replay", "routing-replay"),
        ("--no-such-flag 1", "unknown option --no-such-flag"),
    ],
)
def test_refusals(launch, words, message):
    status, errors = launch(SHORT + words)
    assert (status, message in errors) == (2, True), errors


def test_a_flag_that_cannot_be_checked_is_named(launch):
    status, errors = launch(SHORT + "--q-lora-rank 8")
    assert (status, "without effect: --q-lora-rank" in errors) == (0, True), errors


def test_the_stock_reward_takes_the_rows_type():
    args = SimpleNamespace(rm_type=None)
    sample = Sample(response="red fox", label="red fox", metadata={"rm_type": "f1"})
    assert asyncio.run(async_rm(args, sample)) == 1
    with pytest.raises(InputError, match="async_rm needs --rm-type"):
        asyncio.run(async_rm(args, Sample()))


def test_a_generate_hook_reaches_the_sampler_as_it_would_sglang(launch, tmp_path):
    (tmp_path / "slime_agent.py").write_text("""
from slime.rollout.sglang_rollout import GenerateState
from slime.utils.http_utils import post
from slime.utils.types import Sample

async def generate(args, sample, sampling_params):
    prompt = GenerateState(args).tokenizer(sample.prompt, add_special_tokens=False)["input_ids"]
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    output = await post(url, {"input_ids": prompt, "sampling_params": sampling_params})
    scored = output["meta_info"]["output_token_logprobs"]
    sample.tokens = prompt + [entry[1] for entry in scored]
    sample.rollout_log_probs = [entry[0] for entry in scored]
    sample.response, sample.response_length = output["text"], len(scored)
    sample.status = Sample.Status.COMPLETED
    return sample
""")
    status, errors = launch(SHORT + "--custom-generate-function-path slime_agent.generate")
    assert status == 0, errors
    assert read_metrics(tmp_path / "run")[0]["train/train_rollout_logprob_abs_diff"] < 1e-5


def test_the_table_names_real_options_and_shadows_none():
    ours = options_of(TrainCommandOptions)
    assert {rule.option for rule in FLAGS.values() if isinstance(rule, Renamed | Sets)} <= set(ours)
    assert {name.replace("-", "_") for name in FLAGS}.isdisjoint(ours)
    assert SHARED_OPTIONS.issubset(ours)


def test_a_generate_hook_appends_tokens_and_leaves_notes_for_the_reward(launch, tmp_path):
    (tmp_path / "slime_tools.py").write_text("""
import copy
from miles.rollout.rm_hub import batched_async_rm
from miles.utils.http_utils import post
from miles.utils.misc import load_function

async def generate(args, sample, sampling_params):
    return await load_function("slime_tools.play")(copy.deepcopy(args), sample, sampling_params)

async def play(args, sample, sampling_params):
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    sample.tokens, mask = [20, 30], []
    for _ in range(2):
        sample.append_response_tokens(args, tokens=[40], trainable=False, text="tool")
        output = await post(url, {"input_ids": sample.tokens, "sampling_params": sampling_params})
        scores, ids, _ = zip(*output["meta_info"]["output_token_logprobs"])
        sample.append_response_tokens(
            args, tokens=ids, log_probs=scores, meta_info=output["meta_info"]
        )
        mask += [0] + [1] * len(ids)
    assert (sample.loss_mask, sample.response_length) == (mask, len(sample.tokens) - 2)
    assert sample.response == "tooltool" and sample.status != sample.Status.PENDING
    sample.tool_calls = 2
    assert await batched_async_rm(args, [sample]) == [2]
    return sample

async def reward(args, sample):
    return getattr(sample, "tool_calls", 0)
""")
    hooks = (
        "--custom-generate-function-path slime_tools.generate --custom-rm-path slime_tools.reward"
    )
    status, errors = launch(SHORT + hooks)
    assert status == 0, errors
    (step,) = read_metrics(tmp_path / "run")
    assert step["rollout/raw_reward"] == 2
    assert step["train/train_rollout_logprob_abs_diff"] < 1e-5


@pytest.mark.parametrize(
    ("text", "score"),
    [("So \\boxed{7}", 1), ("\\boxed{8}", -1), ("Answer: 7", -1), ("\\boxed{7}" + " a" * 50, -1)],
)
def test_dapos_strict_box(text, score):
    assert compute_score(text, "7", strict_box_verify=True)["score"] == score


def test_a_singleton_is_made_once():
    class State(metaclass=SingletonMeta):
        def __init__(self, number):
            self.number = number

    assert (State(1).number, State(2).number) == (1, 1)


def test_ifbench_asks_the_benchmarks_own_checkers(monkeypatch):
    def check(example, responses):
        assert (example.instruction_id_list, example.kwargs) == (["length"], [{"most": 3}])
        return SimpleNamespace(follow_all_instructions=len(responses[example.prompt]) <= 3)

    row = {"instruction_id_list": ["length"], "kwargs": [{"most": 3, "other": None}]}
    monkeypatch.setitem(sys.modules, "evaluation_lib", None)
    with pytest.raises(InputError, match="needs a clone of allenai/IFBench"):
        graders.label_rule("ifbench")(None, row)
    library = SimpleNamespace(InputExample=SimpleNamespace, test_instruction_following_strict=check)
    monkeypatch.setitem(sys.modules, "evaluation_lib", library)
    replies = ("<think>At length.</think>abc", "abcd")
    assert [graders.grade("ifbench", Sample(response=x, metadata=row)) for x in replies] == [1, 0]
