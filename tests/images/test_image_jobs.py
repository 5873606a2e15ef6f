"""Runs, commands, the Trainer, the server and episodes, each with images."""

import base64
import io
import json
import re
import shutil

import inphase
import openai
import pytest
import torch
import transformers
from edge_support import (
    END_OF_TURN,
    SHORT,
    assistant,
    flags,
    parity,
    published_template,
    read_replies,
    user,
    write_rows,
)
from engine_models import read_tensors
from engine_oracle import assert_all_close, assert_same_bits, joined
from image_support import (
    END,
    PAD,
    PLACEHOLDER,
    START,
    TOWER,
    Oracle,
    data_url,
    file_of,
    followed_by,
    image_rows,
    picture,
    sequence,
    write_vision_model,
)
from inphase import InputError, _engine
from inphase.cli import main
from inphase.config.rl_options import ALGORITHMS
from inphase.rollout.episodes.episode import Episode
from PIL import Image
from safetensors.torch import save_file
from serving_support import running

ROWS = image_rows(6)
GAP = "train/train_rollout_logprob_abs_diff"


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def with_pictures(encoded, rows):
    """For transformers, which takes PIL's images."""
    return [
        ids | {"images": [*map(opened, row["images"])]}
        for ids, row in zip(encoded, rows, strict=True)
    ]


def tower_of(folder):
    return {name: x for name, x in read_tensors(folder).items() if name.startswith(TOWER)}


@pytest.fixture
def job(folders, device, tmp_path):
    paths = {"model": folders(), "data": write_rows(tmp_path / "rows.jsonl", ROWS)}
    sizes = {"steps": 2, "batch_size": 3, "max_new_tokens": 5, "shuffle": False, "lr": 1e-2}
    return paths | sizes | {"out": tmp_path / "run", "device": device, "dtype": "float32"}


@pytest.fixture
def rl(job):
    return job | {"reward": parity, "group_size": 4}


@pytest.fixture
def trainer(folders, device):
    return inphase.Trainer(folders(), device=device, dtype="float32")


@pytest.mark.parametrize(
    ("vision", "recompute"), [("auto", "auto"), ("train", "none"), ("train", "all")]
)
def test_sft_takes_transformers_steps(job, trainer, vision, recompute):
    plain = {"optimizer": "sgd", "weight_decay": 0, "clip_grad": 0, "lr": 0.1}
    steps = inphase.train(**job | plain, algorithm="sft", vision=vision, recompute=recompute)
    oracle, rows = Oracle(job["model"]), with_pictures(trainer.tokenizer.encode_rows(ROWS), ROWS)
    oracle.model.model.visual.requires_grad_(vision == "train")
    optimizer = torch.optim.SGD(oracle.model.parameters(), lr=0.1)
    for step, batch in zip(steps, (rows[:3], rows[3:]), strict=True):
        weights = joined(row["weights"][1:] for row in batch)
        loss = -(torch.cat([*map(oracle.logprobs, batch)]) * weights).sum() / weights.sum()
        assert step["train/loss"] == pytest.approx(loss.item(), rel=1e-4)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    start, trained = read_tensors(job["model"]), read_tensors(job["out"] / "model")
    changes = {name: x.detach() - start[name] for name, x in oracle.model.named_parameters()}
    assert_all_close({name: x - start[name] for name, x in trained.items()}, changes, 2e-3)
    saved = read_tensors(job["out"] / "checkpoints/step-000002")
    assert any(name.startswith(TOWER) for name in saved) == (vision == "train")


@pytest.mark.parametrize(
    ("options", "learning"),
    [
        ({"vision": "train", "train_only": ["visual.merger"]}, r".*merger"),
        (
            {"vision": "train", "freeze": ["visual.blocks", "pos_embed"]},
            r"(?!.*(blocks|pos_embed))",
        ),
        ({"train_only": ["mlp"]}, r".*language_model.*mlp"),
    ],
    ids=str,
)
def test_parts_of_the_tower_can_be_frozen(job, options, learning):
    inphase.train(**job | options, algorithm="sft")
    start, trained = read_tensors(job["model"]), read_tensors(job["out"] / "model")
    changed = {name for name, x in start.items() if not torch.equal(x, trained[name])}
    assert changed == {name for name in start if re.match(learning, name)}


@pytest.mark.parametrize("algorithm", ["dpo", "kto"])
def test_preferences_are_scored_with_their_images(job, trainer, oracles, algorithm):
    """The second row's prompt is what its two chats begin with."""
    first, second = (user([url_part(data_url(picture(2, 3, seed)))]) for seed in (0, 1))
    rows = [
        {"prompt": "<image>?", "images": ROWS[0]["images"], "chosen": "A", "rejected": "Bb"},
        {"chosen": [first, assistant("Cc")], "rejected": [first, assistant("D")]},
        {"prompt": [second], "chosen": "Cc", "rejected": "D"},
    ]
    data = write_rows(job["data"], rows)
    job |= {"batch_size": 3 if algorithm == "dpo" else 6, "eval_data": data, "vision": "train"}
    del job["max_new_tokens"]
    steps = inphase.train(**job, algorithm=algorithm)
    chosen = [ROWS[0] | {"prompt": "<image>?", "label": "A"}]
    chosen += [{"prompt": "<image>", "images": [data_url(picture(2, 3, n))]} for n in (0, 1)]
    chosen = [{"label": "Cc"} | row for row in chosen]
    encoded = with_pictures(trainer.tokenizer.encode_rows(chosen), chosen)
    total = sum(oracles().logprobs(row) @ joined([row["weights"][1:]]) for row in encoded)
    assert steps[0]["train/logps/chosen"] == pytest.approx(total.item() / 3, rel=1e-4)
    assert steps[0]["train/rewards/chosen"] == pytest.approx(0, abs=1e-5)
    assert steps[1]["train/loss"] < steps[0]["train/loss"]


def test_a_reward_model_takes_no_images(rl, tmp_path):
    pair = {"prompt": "?", "chosen": "A", "rejected": "B"}
    options = {"model": rl["model"], "algorithm": "reward-model", "out": tmp_path / "judge"}
    with pytest.raises(InputError, match=r"pairs.jsonl:1: .* a reward model takes none"):
        rows = [pair | {"images": ROWS[0]["images"]}]
        inphase.train(**options, data=write_rows(tmp_path / "pairs.jsonl", rows))
    inphase.train(**options, data=write_rows(tmp_path / "pairs.jsonl", [pair]))
    with pytest.raises(InputError, match="has images, but a reward model would not see them"):
        inphase.train(**rl | {"reward": str(tmp_path / "judge/model")})


def test_slimes_flags_name_the_images_field(job, tmp_path, capsys):
    picture(2, 3).save(tmp_path / "a.png")
    write_rows(job["data"], [{"question": "<image>?", "answer": "1", "figures": ["a.png"]}] * 2)
    words = SHORT.format(**job).split()
    assert main(["train", *words, "--multimodal-keys", '{"video": "figures"}']) != 0
    assert "give only images" in capsys.readouterr().err
    assert main(["train", *words, "--multimodal-keys", '{"image": "figures"}']) == 0
    assert "the vision tower stays frozen" in capsys.readouterr().err
    assert [len(group["images"]) for group in read_replies(job["out"], 1)] == [1, 1]


def test_a_dry_run_shows_a_place_for_each_image(job, capsys):
    assert (
        main(["train", "--dry-run", *flags(model=job["model"], data=job["data"], algorithm="sft")])
        == 0
    )
    assert f"{PLACEHOLDER}and what?" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        {"vision": "train", "kl_loss_coef": 0.1},
        {"lora_rank": 2, "kl_loss_coef": 0.1},
        {"vision": "train", "kl_loss_coef": 0.1, "ref_update_every": 1},
        {"kl_loss_coef": 0.1, "reference": True},
        {"vision": "train", "optimizer": "muon", "recompute": "all"},
        {"share_prompts": False, "microbatch_tokens": 30},
        *({"algorithm": name} for name in sorted(ALGORITHMS.keys() - {"distill"})),
        {"algorithm": "distill", "teacher": True},
    ],
    ids=str,
)
def test_each_reply_of_a_group_is_trained_with_its_images(rl, folders, options):
    """The trainer's log-probabilities are the sampler's, also once the tower has changed.

    Another trainer's fault: https://github.com/modelscope/ms-swift/issues/9287
    """
    exact = rl["device"] == "cpu"
    others = {"teacher": folders("experts"), "reference": folders()}
    others = {role: folder for role, folder in others.items() if role in options}
    steps = inphase.train(**rl | options | others, exact=exact)
    if "kl_loss_coef" in options:
        assert steps[0]["train/kl_loss"] == pytest.approx(0, abs=1e-6)
    assert all(step[GAP] <= (0 if exact else 1e-5) for step in steps)
    assert all(step["train/grad_norm"] > 0 for step in steps)
    if "vision" not in options:
        assert_same_bits(tower_of(rl["out"] / "model"), tower_of(rl["model"]))


def test_a_run_goes_on_when_the_policy_samples_an_image_token(rl):
    sampled = []

    def reward(sample):
        sampled.extend(sample.tokens[-sample.response_length :])
        return parity(sample)

    steps = inphase.train(**rl | {"reward": reward, "max_new_tokens": 80})
    assert PAD in sampled
    assert all(step[GAP] < 1e-5 for step in steps)


def test_a_step_encodes_each_groups_images_once(rl, monkeypatch):
    """That holds over sampling and two updates."""
    runs, new_run = [], _engine.Run
    monkeypatch.setattr(_engine, "Run", lambda *given: runs.append(new_run(*given)) or runs[0])
    inphase.train(**rl | {"steps": 1, "batch_size": 6, "updates_per_step": 2})
    assert runs[0].model.encoded_images() == sum(len(row["images"]) for row in ROWS)


@pytest.mark.parametrize("options", [{"sample_ahead": 1}, {"vision": "train"}], ids=str)
def test_a_resumed_run_is_the_unbroken_one(rl, tmp_path, options):
    """With `sample_ahead`, the checkpoint holds groups, and their pixels with them."""
    rl |= options | {"device": "cpu", "steps": 3, "save_every": 1, "keep_checkpoints": 0}
    inphase.train(**rl)
    again = shutil.copytree(rl["out"], tmp_path / "again")
    for folder in ("model", "checkpoints/step-000002", "checkpoints/step-000003"):
        shutil.rmtree(again / folder)
    other = "frozen" if "vision" in options else "train"
    with pytest.raises(InputError, match=r"was saved with(out)? --vision train"):
        inphase.train(**rl | {"out": again, "vision": other})
    inphase.train(**rl | {"out": again})
    assert_same_bits(read_tensors(again / "model"), read_tensors(rl["out"] / "model"))


def test_the_commands_see_the_images(job, trainer, oracles, capsys, monkeypatch):
    def run(*words, **options):
        shared = {name: job[name] for name in ("model", "data", "device", "dtype")}
        assert main([*words, *flags(**shared | options)]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    replies = run("generate", max_new_tokens=6)
    monkeypatch.setattr("inphase.data.dataset._MOST_PIXELS_AT_ONCE", 1)
    assert run("generate", max_new_tokens=6) == replies
    groups = trainer.sample(trainer.tokenizer.encode_prompts(ROWS), 1, 6, seed=0)
    assert [each["tokens"] for each in replies] == [reply.tokens for (reply,) in groups]

    rows = with_pictures(trainer.tokenizer.encode_rows(ROWS), ROWS)
    weights = joined(row["weights"][1:] for row in rows)
    loss = -(torch.cat([*map(oracles().logprobs, rows)]) * weights).sum() / weights.sum()
    assert run("eval")[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert run("eval", reward="exact", max_new_tokens=2)[0]["rows"] == 6


def test_held_out_images_load_the_tower_of_a_run_on_text(job, tmp_path):
    text = write_rows(tmp_path / "text.jsonl", [{"prompt": "1+1", "label": 2}])
    steps = inphase.train(**job | {"data": text, "eval_data": job["data"]}, algorithm="sft")
    assert steps[-1]["eval/rows-loss"] > 0


def test_saved_replies_have_their_prompts_images(rl):
    inphase.train(**rl | {"steps": 1})
    groups = read_replies(rl["out"], 1)
    assert [[opened(url).size for url in group.get("images", [])] for group in groups] == [
        [opened(url).size for url in row["images"]] for row in ROWS[:3]
    ]
    assert groups[1]["prompt"].count("<|image_pad|>") == 2


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"engines": 1}, "has images, but separate engines take none"),
        ({"generate_hook": lambda args, sample, parameters: sample}, "--generate-hook takes none"),
        ({"algorithm": "distill", "teacher": "http://127.0.0.1:9/generate"}, "--teacher at a URL"),
        ({"vision": "train", "lora_rank": 2}, "--vision train does not go with LoRA"),
    ],
)
def test_what_takes_no_images_says_so(rl, options, problem):
    with pytest.raises(InputError, match=problem):
        inphase.train(**rl | options)


def test_a_trainer_loads_the_tower_when_needed_and_encodes_a_groups_image_once(trainer, oracles):
    trainer.sample([[20, 21]], max_new_tokens=3)
    image = picture(9, 8)
    asked = {"prompt": "<image>?", "images": [image]}
    with pytest.raises(InputError, match="use encode_prompts"):
        trainer.tokenizer.encode_prompt(asked)
    (prompt,) = trainer.tokenizer.encode_prompts([asked])
    (replies,) = trainer.sample([prompt], n=4, max_new_tokens=5, stop_tokens=[])
    expected = oracles().of_replies([prompt | {"images": [image]}], replies)
    rows = [followed_by(prompt, reply.tokens) for reply in replies]
    for values in (
        [reply.logprobs for reply in replies],
        trainer.forward(rows).logprobs,
        trainer.forward_backward(rows).logprobs,
    ):
        torch.testing.assert_close(joined(x[-5:] for x in values), expected, rtol=1e-4, atol=0)
    assert trainer._trainer.encoded_images() == 1


def test_a_trainer_tells_rows_apart_by_their_pixels_and_loses_none(trainer, oracles, folders):
    rows = [sequence(9, picture(3, 4, seed), 9) for seed in range(3)]
    expected = torch.cat([*map(oracles().logprobs, rows)]).detach()
    as_files = [row | {"images": [file_of(row["images"][0])]} for row in rows]
    for values in (trainer.forward(rows).logprobs, inphase.load(folders()).logprobs(as_files)):
        torch.testing.assert_close(joined(values), expected, rtol=1e-4, atol=0)
    ids = rows[0]["input_ids"]
    for row, problem in [
        ({"input_ids": ids}, r"rows\[0\]: it has 1 place for an image, but 0 images"),
        (rows[0] | {"input_ids": ids[:15]}, "0 places for an image, but 1 image"),
        (rows[0] | {"images": [picture(2, 2)]}, "needs 4 tokens, but its place has 12"),
        ({"input_ids": ids, "pixel_values": torch.ones(2)}, 'only a list of "images"'),
    ]:
        with pytest.raises(InputError, match=problem):
            trainer.forward_backward([row])


def test_a_random_tower_is_saved_and_exported_with_its_model(tmp_path):
    folder = write_vision_model(tmp_path / "files", "dense", weights=False)
    first, second = (
        inphase.Trainer(folder, device="cpu", random_weights=True, seed=seed) for seed in (1, 2)
    )
    rows = [sequence(2, picture(2, 3), 4)]
    values = first.forward(rows).logprobs
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert second.forward(rows).logprobs == values
    second.export(tmp_path / "out")
    expected = Oracle(tmp_path / "out").logprobs(rows[0]).detach()
    torch.testing.assert_close(joined(values), expected, rtol=1e-4, atol=0)


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.slow
def test_the_chat_route_takes_data_urls_and_nothing_else(folders, oracles, tmp_path):
    def chat(url):
        messages = [user([url_part(url), {"type": "text", "text": "What is it?"}])]
        asked = {"max_tokens": 5, "logprobs": True, "return_token_ids": True, "ignore_eos": True}
        return server.call("/v1/chat/completions", asked | {"messages": messages})

    def assert_agrees(oracle, image, cached):
        _, answer = chat(data_url(image))
        (choice,) = answer["choices"]
        row = {"input_ids": answer["prompt_token_ids"] + choice["token_ids"], "images": [image]}
        actual = [each["logprob"] for each in choice["logprobs"]["content"]]
        assert actual == pytest.approx(oracle.logprobs(row)[-5:].tolist(), rel=1e-4)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == cached

    picture(2, 2).save(tmp_path / "own.png")
    with running(folders(), max_length=200) as server:
        assert server.call("/model_info")[1]["has_image_understanding"]
        for seed, cached in ((0, 0), (1, 0), (0, 64)):
            assert_agrees(oracles(), picture(7, 9, seed), cached)
        # New weights bring their tower, whose cached outputs must not outlive the old one.
        changed = shutil.copytree(folders(), tmp_path / "changed")
        tensors = {k: x * (1 + k.startswith(TOWER)) for k, x in read_tensors(changed).items()}
        text_only = {k: x for k, x in tensors.items() if not k.startswith(TOWER)}
        for weights in (tensors, text_only):
            save_file(weights, changed / "model.safetensors", metadata={"format": "pt"})
            if weights is tensors:
                oracle = Oracle(shutil.copytree(changed, tmp_path / "copy"))
            update = server.call("/update_weights_from_disk", {"model_path": str(changed)})
            assert update[1]["success"]
            assert_agrees(oracle, picture(7, 9), cached=0)
        for url, problem in [
            (str(tmp_path / "own.png"), "must be a data URL"),
            (server.url + "/health", "must be a data URL"),
            (data_url(picture(4, 4))[:-900], "image 1 is damaged"),
            (data_url(picture(15, 15)), "maximum context length"),
        ]:
            status, answer = chat(url)
            assert (status, problem in answer["error"]["message"]) == (400, True), answer


class Screen:
    """Answers with a screenshot, then with text alone, and then with a file that it overwrites."""

    def __init__(self, sample, path):
        self.seed, self.path, self.turn = sample.index, path / f"{sample.index}.png", 0

    def step(self, message):
        self.turn += 1
        shot = picture(self.turn, 3, self.seed)
        shot.save(self.path)
        from_file = user([{"type": "image", "image": str(self.path)}])
        return {1: shot, 2: "Nothing new.", 3: from_file}.get(self.turn)

    def reward(self):
        return self.seed % 2


def test_an_environment_returns_screenshots_on_some_turns(job, tmp_path):
    """Another trainer's fault: https://github.com/modelscope/ms-swift/issues/9095"""
    job |= {"device": "cpu", "exact": True, "steps": 1, "group_size": 2}
    (step,) = inphase.train(**job, environment=lambda sample: Screen(sample, tmp_path))
    assert (step[GAP], step["train/grad_norm"] > 0) == (0, True)
    for group in read_replies(job["out"], 1):
        shots = [opened(url).size for reply in group["replies"] for url in reply.get("images", [])]
        assert {(24, 8), (24, 24)} == set(shots)


def test_an_episode_goes_on_when_the_policy_samples_a_whole_placeholder(job, tmp_path, monkeypatch):
    prompts, reply_to = [], Episode.reply_to

    async def with_placeholder(episode, prompt, limit, images, grammar):
        prompts.append((prompt, images))
        await reply_to(episode, prompt, limit, images)
        return _engine.Reply([START, PAD, END, END_OF_TURN], [-1.0] * 4, False)

    monkeypatch.setattr(Episode, "reply_to", with_placeholder)
    job |= {"steps": 1, "batch_size": 1, "group_size": 2}
    inphase.train(**job, environment=lambda sample: Screen(sample, tmp_path))
    assert [reply["failure"] for reply in read_replies(job["out"], 1)[0]["replies"]] == [None] * 2
    prompt, images = max(prompts, key=lambda each: len(each[0]))
    assert (len(images), prompt.count(START)) == (3, 6)
    assert all(prompt[x.first_token - 1 : x.first_token + 2] == [START, PAD, PAD] for x in images)


def test_a_tools_screenshot_is_written_as_the_published_template_has_it(job, tmp_path, monkeypatch):
    folder = write_vision_model(tmp_path / "model", "dense", published_template("qwen3_5_think"))
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(folder), []
    call = "</think>\n\n<tool_call>\n<function=look>\n</function>\n</tool_call><|im_end|>"

    async def calling(episode, prompt, limit, images, grammar):
        prompts.append((tokenizer.decode(prompt), images))
        ids = tokenizer.encode(call)
        return _engine.Reply(ids, [-1.0] * len(ids), False)

    class Camera:
        def __init__(self, sample):
            self.tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]

        def step(self, message):
            return file_of(picture(1, 2))

    monkeypatch.setattr(Episode, "reply_to", calling)
    job |= {"model": folder, "steps": 1, "batch_size": 1, "group_size": 2, "max_turns": 2}
    inphase.train(**job | {"max_new_tokens": 99}, environment=Camera, reward=parity)
    text, images = prompts[-1]
    shot = "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>"
    assert f"<tool_response>\n{shot}\n</tool_response>" in text
    assert len(images) == 2


def test_an_environments_first_prompt_may_have_an_image(job, tmp_path):
    class Shown:
        def __init__(self, sample):
            parts = [{"type": "image", "image": picture(1, 2)}, {"type": "text", "text": "What?"}]
            self.first_prompt = [{"role": "user", "content": parts}]

        def step(self, message):
            return None

    job |= {"data": write_rows(tmp_path / "text.jsonl", [{"prompt": "A long prompt of the row."}])}
    inphase.train(**job | {"steps": 1}, environment=Shown, reward=parity, vision="frozen")
    reply = read_replies(job["out"], 1)[0]["replies"][0]
    assert len(reply["images"]) == 1 and "What?" in reply["transcript"][0]["text"]


def test_screenshots_without_the_tower_say_how_to_load_it(job, tmp_path):
    job |= {"data": write_rows(tmp_path / "text.jsonl", [{"prompt": "Look."}]), "group_size": 2}
    job["environment"] = lambda sample: Screen(sample, tmp_path)
    with pytest.raises(InputError, match="pass --vision frozen"):
        inphase.train(**job)
    assert inphase.train(**job, vision="frozen")[-1][GAP] < 1e-5


def test_an_agent_that_swaps_an_image_starts_a_new_segment(job, tmp_path):
    """The two requests have the same text, and the same ids."""

    def agent(sample, url):
        client = openai.OpenAI(base_url=url, api_key="none")
        earlier = []
        for seed in (0, 0, 1):
            messages = [user([url_part(data_url(picture(2, 3, seed)))]), *earlier]
            answer = client.chat.completions.create(model="policy", messages=messages)
            earlier += [{"role": "assistant", "content": answer.choices[0].message.content}]
            earlier += [user("And?")]
        return sample.index % 2

    data = write_rows(tmp_path / "text.jsonl", [{"prompt": "Look."}])
    job |= {"data": data, "device": "cpu", "steps": 1, "batch_size": 1, "group_size": 2}
    (step,) = inphase.train(**job, agent=agent, vision="frozen", exact=True)
    assert step[GAP] == 0
    assert len(read_replies(job["out"], 1)[0]["replies"]) >= 4
