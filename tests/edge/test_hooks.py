"""Hooks with slime's signatures. Where one restates a built-in, the weights must come out alike."""

import asyncio
import itertools

import inphase
import pytest
import torch
from edge_support import byte_tokenizer, parity, read_replies, write_rows
from inphase import InputError
from inphase.slime.stock import generate, post
from safetensors.torch import load_file


@pytest.fixture
def train(job, tmp_path):
    numbers = itertools.count()

    def run(**options):
        run.out = tmp_path / f"run-{next(numbers)}"
        usual = {"reward": parity, "optimizer": "sgd", "lr": 0.1, "out": run.out, "shuffle": False}
        return inphase.train(**job | usual | options)

    return run


@pytest.fixture
def assert_alike(train, model_dir):
    def change(options):
        steps = train(**options)
        start, end = (load_file(f / "model.safetensors") for f in (model_dir, train.out / "model"))
        return steps, torch.cat([(end[name] - start[name]).flatten() for name in start])

    def check(hooked, built_in):
        (steps, actual), (_, expected) = change(hooked), change(built_in)
        assert (actual - expected).norm() < 1e-4 * expected.norm()
        return steps

    return check


def centred(args, samples):
    rewards = torch.tensor([float(sample.get_reward_value(args)) for sample in samples])
    groups = rewards.view(-1, args.n_samples_per_prompt)
    return (rewards + 10).tolist(), (groups - groups.mean(1, keepdim=True)).flatten().tolist()


def test_post_processing(assert_alike):
    steps = assert_alike({"post_process_hook": centred}, {"std_normalization": False})
    assert 10 < steps[0]["rollout/raw_reward"] < 11


def test_advantages(assert_alike):
    def raw(args, data):
        pairs = zip(data["raw_reward"], data["log_probs"], strict=True)
        data["advantages"] = [torch.full_like(logprobs, reward) for reward, logprobs in pairs]

    assert_alike({"advantage_hook": raw}, {"reward_normalization": False})


@pytest.mark.parametrize("options", [{}, {"loss_mean": "token", "microbatch_tokens": 30}], ids=str)
def test_a_loss_over_log_probabilities_and_entropy(assert_alike, options):
    def clipped(args, batch, logits, reducer):
        ratio = (torch.cat(logits.log_probs) - torch.cat(batch["log_probs"])).exp()
        advantages = torch.cat(batch["advantages"])
        held = ratio.clamp(1 - args.eps_clip, 1 + args.eps_clip_high)
        entropy = reducer(torch.cat(logits.entropy))
        loss = reducer(torch.maximum(-ratio * advantages, -held * advantages)) - 0.5 * entropy
        return loss, {"mine": entropy}

    options = options | {"updates_per_step": 2, "eps_clip": 0.01}
    steps = assert_alike(options | {"loss_hook": clipped}, options | {"entropy_coef": 0.5})
    assert 5 < steps[0]["train/mine"] < 6


def test_a_loss_hook_serves_sft_too(job, capsys):
    def doubled(args, batch, logits, reducer):
        assert batch["response_lengths"] == [len(row) for row in logits.log_probs] == [3] * 4
        return -2 * reducer(torch.cat(logits.log_probs)), {"rows": len(batch["tokens"])}

    job |= {"algorithm": "sft", "optimizer": "sgd", "clip_grad": 0, "weight_decay": 0, "lr": 0.1}
    hooked = inphase.train(**job, loss_hook=doubled)
    plain = inphase.train(**job | {"out": job["out"].with_name("plain"), "lr": 0.2})
    for ours, theirs in zip(hooked, plain, strict=True):
        for name in ("train/loss", "train/grad_norm"):
            assert ours[name] == pytest.approx(2 * theirs[name], rel=1e-5)
    assert hooked[0]["train/rows"] == 4
    assert "--loss-hook" not in capsys.readouterr().err


def test_what_a_reward_puts_in_metadata_reaches_later_hooks_as_it_is(train):
    made, seen = [], []

    def reward(sample):
        made.append(sample.metadata.setdefault("own", object()))
        return sample.tokens[-1] % 2

    def look(args, groups):
        seen.extend(sample.metadata["own"] for group in groups for sample in group)
        assert groups[0][0].session_id is None  # one of slime's fields

    train(reward=reward, sample_hook=look)
    assert made and {*map(id, seen)} == {*map(id, made)}


@pytest.mark.parametrize(
    "use", [lambda x: x.float(), lambda x: x[0], lambda x: x / 2, lambda x: torch.softmax(x, -1)]
)
def test_a_loss_that_wants_the_logits_is_refused_by_name(train, use):
    def greedy(args, batch, logits, reducer):
        return use(logits)

    with pytest.raises(InputError, match="--loss-hook greedy failed: it uses the full logits"):
        train(loss_hook=greedy)


def test_removed_samples_train_nothing_but_stay_in_the_baseline(train):
    def remove_the_good(args, groups):
        for sample in itertools.chain(*groups):
            sample.remove_sample = sample.reward == 1

    train(sample_hook=remove_the_good)
    replies = [reply for group in read_replies(train.out, 1) for reply in group["replies"]]
    assert {(reply["reward"], reply["trained_tokens"] > 0) for reply in replies} == {
        (1, False),
        (0, True),
    }
    assert all(reply["advantage"] < 0 for reply in replies if reply["reward"] == 0)


def test_a_sample_hook_may_change_rewards(assert_alike):
    def invert(args, groups):
        for sample in itertools.chain(*groups):
            sample.reward = 1 - sample.reward

    assert_alike({"sample_hook": invert}, {"reward": lambda sample: 1 - parity(sample)})


def mask_out(sample):
    sample.loss_mask = [0] * sample.response_length
    return True


async def never_awaited(args, samples):
    return True


def test_the_stock_filter_drops_groups_of_equal_rewards(train):
    def reward(sample):
        return sample.index % 2 if sample.label % 2 else 1

    steps = train(reward=reward, dynamic_filter="nonzero-std")
    assert steps[0]["rollout/dynamic_filter/drop_zero_std_1.0"] == 3
    assert [group["label"] for group in read_replies(train.out, 1)] == [1, 1, 3, 3]


def test_a_buffer_hook_chooses_what_is_carried_on(train):
    chosen = []

    def last_first(args, rollout_id, buffer, count):
        taken = [buffer.pop() for _ in range(2)]
        buffer.clear()
        chosen.extend((rollout_id, group[0].group_index) for group in taken)
        return taken

    train(over_sampling=8, partial_rollout=True, buffer_hook=last_first, max_sequences=8)
    assert chosen == [(1, 7), (1, 6)]
    assert [group["group"] for group in read_replies(train.out, 2)] == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_hook": lambda batch: 0}, r"must take the arguments \(args, batch, logits, reducer"),
        ({"loss_hook": lambda a, b, c, d: 1.0}, "must return a scalar that has a gradient"),
        ({"advantage_hook": lambda a, data: None}, 'must set data."advantages"'),
        ({"advantage_hook": lambda a, d: d.update(advantages=[[1]])}, "one tensor for each sample"),
        ({"post_process_hook": lambda a, samples: ([1], [1])}, "two lists of 32 finite numbers"),
        ({"sample_hook": lambda a, groups: 1 / 0}, r"ZeroDivisionError.*test_hooks.py:\d+"),
        ({"dynamic_filter": lambda a, samples: None}, "must return True, False or"),
        ({"reward": mask_out}, "the reward or the filter changed a sample's loss_mask"),
        (
            {"dynamic_filter": lambda a, samples: mask_out(samples[0])},
            "changed a sample's loss_mask",
        ),
        ({"sample_hook": lambda a, groups: mask_out(groups[0][0])}, "changed a sample's loss_mask"),
        ({"sample_hook": lambda a, g: setattr(g[0][0], "reward", None)}, "not a finite number"),
        ({"dynamic_filter": lambda a, s: setattr(s[0], "reward", 9)}, "changed a reward"),
        ({"sample_hook": never_awaited}, "must be a plain function"),
        ({"dynamic_filter": never_awaited}, "must be a plain function"),
        ({"generate_hook": lambda a, sample, p: None}, "must return a Sample"),
        ({"generate_hook": lambda a, sample, p: 1 / 0}, "--generate-hook <lambda> failed: Zero"),
    ],
)
def test_a_broken_hook_is_explained(train, options, message):
    with pytest.raises(InputError, match=message):
        train(**options)


TOOL_OUTPUT = byte_tokenizer().encode("tool").ids


async def two_turns(args, sample, sampling_params):
    sample.loss_mask = []
    await generate(args, sample, sampling_params)
    await asyncio.sleep(0.001 * (sample.index % 3))
    sample.tokens += TOOL_OUTPUT
    sample.response_length += len(TOOL_OUTPUT)
    sample.loss_mask += [0] * len(TOOL_OUTPUT)
    sample.rollout_log_probs += [0.0] * len(TOOL_OUTPUT)
    return await generate(args, sample, sampling_params)


def test_an_episode_trains_on_the_sampled_ids_and_not_on_a_tools_output(train, sums):
    steps = train(generate_hook=two_turns, eval_data=sums, temperature=0.7, top_k=50)
    assert max(step["train/train_rollout_logprob_abs_diff"] for step in steps) < 1e-5
    assert steps[-1]["eval/sums-response_len"] > 8
    for group in read_replies(train.out, 2):
        assert {reply["tokens"] - reply["trained_tokens"] for reply in group["replies"]} == {4}


def test_episodes_repeat_with_the_seed(assert_alike):
    assert_alike({"generate_hook": two_turns}, {"generate_hook": two_turns})


def test_the_pieces_of_an_episode_count_once(assert_alike):
    async def whole(args, sample, sampling_params):
        sample.reward = sample.index % 3
        return await generate(args, sample, sampling_params)

    async def in_pieces(args, sample, sampling_params):
        sample = await whole(args, sample, sampling_params)
        later = sample.response_length - 1
        if sample.index % 2 or not later:
            return sample
        return [
            inphase.Sample(tokens=sample.tokens[:-later], response_length=1, reward=sample.reward),
            inphase.Sample(tokens=sample.tokens, response_length=later, reward=sample.reward),
        ]

    assert_alike({"generate_hook": in_pieces}, {"generate_hook": whole})


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"input_ids": [9999]}, "outside the model's vocabulary"),
        ({"text": "a", "sampling_params": {"temperature": 0}}, "the run samples with 1"),
        ({"text": "a", "sampling_params": {"min_p": 0.1}}, "min_p is not supported: an episode"),
    ],
)
def test_a_request_that_the_sampler_cannot_meet(train, payload, message):
    async def ask(args, sample, sampling_params):
        await post(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate", payload)

    with pytest.raises(InputError, match=message):
        train(generate_hook=ask)


def test_a_teacher_behind_a_url_teaches_as_a_local_one(assert_alike, make_model, serve):
    folder = make_model(seed=1)
    teacher = inphase.load(folder)

    def answer(request):
        assert request["sampling_params"]["max_new_tokens"] == 0
        ids = request["input_ids"]
        scores = zip([None, *teacher.logprobs([ids])[0]], ids, strict=True)
        return 200, {"meta_info": {"input_token_logprobs": [[*pair, None] for pair in scores]}}

    distil = {"algorithm": "distill", "reward": None, "batch_size": 2, "group_size": 2}
    remote = distil | {"teacher": f"{serve(answer)}/generate"}
    assert assert_alike(remote, distil | {"teacher": folder})[0]["train/opd_reverse_kl"] != 0


def test_a_teacher_that_scores_other_ids_is_refused(train, serve):
    url = serve(lambda request: (200, {"meta_info": {"input_token_logprobs": [[-1, 0, None]] * 9}}))
    with pytest.raises(InputError, match="did not answer with a finite log-probability for each"):
        train(teacher=url)


def test_a_teacher_with_another_tokenizer_is_refused(train, make_model):
    path = make_model() / "tokenizer.json"
    path.write_text(path.read_text().replace("<think>", "<ponder>"))
    with pytest.raises(InputError, match="has another tokenizer"):
        train(teacher=path.parent)


def test_held_out_sets_with_pass_at_k(train, sums, tmp_path):
    one = write_rows(tmp_path / "one.jsonl", [{"prompt": "a"}])
    sets = {"plain": str(sums), "many": {"data": str(one), "samples": 4, "temperature": 1}}
    last = train(reward=lambda sample: sample.index % 4 == 0, eval_sets=sets)[-1]
    assert [last[f"eval/many-pass@{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert (last["eval/many"], last["eval/plain"]) == (0.25, 0.3)
    rates = [last[f"passrate/pass@{k}"] for k in (1, 2, 4, 8)]
    assert rates == pytest.approx([2 / 8, 1 - 15 / 28, 1 - 15 / 70, 1])
