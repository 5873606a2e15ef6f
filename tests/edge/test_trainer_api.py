"""What a user's own loop meets around the Trainer's maths: text, files and mistakes."""

import json
from unittest.mock import Mock

import inphase
import pytest
import torch
from edge_support import END_OF_TURN, assistant, snapshot, user, write_rows
from inphase import InputError
from inphase.training import trainer as trainer_module
from safetensors.torch import load_file
from transformers import AutoTokenizer

CHATS = [
    [user("2+2?"), assistant("4"), user("Sure?"), assistant("Yes")],
    [user("a"), assistant("b")],
]
ROW = {"input_ids": [9, 10, 11]}


@pytest.fixture
def trainer(model_dir):
    return inphase.Trainer(model_dir, device="cpu")


def test_a_loop_on_the_tokenizer_s_rows_is_inphase_train(job, trainer, tmp_path):
    rows = [{"messages": CHATS[0]}, {"prompt": "hi", "completion": "ok", "weight": 0.5}]
    write_rows(job["data"], rows)
    steps = inphase.train(**job, algorithm="sft", shuffle=False)

    encoded = trainer.tokenizer.encode_rows(rows)
    targets = sum(bool(weight) for row in encoded for weight in row["weights"][1:])
    mean = [row | {"weights": [x / targets for x in row["weights"]]} for row in encoded]
    for step in steps:
        assert trainer.forward_backward(mean).loss == pytest.approx(step["train/loss"], rel=1e-5)
        norm = trainer.optim_step(job["lr"]).grad_norm
        assert norm == pytest.approx(step["train/grad_norm"], rel=1e-5)

    trained = trainer.forward(encoded).logprobs
    fresh = inphase.Trainer(job["model"], device="cpu")
    fresh.load(job["out"])
    assert fresh.updates == 2
    assert fresh.forward(encoded).logprobs[0] == pytest.approx(trained[0], rel=1e-4)


def test_prompts_and_replies_are_transformers(model_dir, trainer):
    theirs = AutoTokenizer.from_pretrained(model_dir)
    expected = theirs.apply_chat_template([user("é?")], add_generation_prompt=True)["input_ids"]
    for prompt in ("é?", [user("é?")], {"question": "é?", "answer": "1"}):
        assert trainer.tokenizer.encode_prompt(prompt) == expected
    assert trainer.tokenizer.decode(expected) == theirs.decode(expected)
    assert (
        trainer.tokenizer.encode_rows(CHATS)[0]["input_ids"]
        == (theirs.apply_chat_template(CHATS[0])["input_ids"])
    )

    rows = trainer.tokenizer.encode_rows(CHATS[1:])
    for _ in range(40):
        trainer.forward_backward(rows)
        trainer.optim_step(1e-2)
    ((reply,),) = trainer.sample([trainer.tokenizer.encode_prompt("a")], temperature=0)
    assert (trainer.tokenizer.reply_text(reply), reply.tokens[-1]) == ("b", END_OF_TURN)


def test_each_call_draws_anew_unless_it_has_a_seed(model_dir, trainer):
    def draw(trainer=trainer, **more):
        return trainer.sample([[9], [9]], n=2, max_new_tokens=9, **more)

    first, seeded = draw(), draw(seed=5)
    assert len({tuple(reply.tokens) for group in first + draw() for reply in group}) == 8
    assert draw(seed=5) == seeded
    assert draw(inphase.Trainer(model_dir, device="cpu")) == first
    assert draw(inphase.Trainer(model_dir, device="cpu", seed=1)) != first


@pytest.mark.parametrize("limit", [3, "3", torch.tensor(3), torch.tensor([3, 3]), iter([3, 3])])
def test_a_limit_is_one_number_or_one_for_each_prompt(trainer, limit):
    groups = trainer.sample([[9], [10]], max_new_tokens=limit, stop_tokens=[])
    assert [len(reply.tokens) for (reply,) in groups] == [3, 3]


def test_a_reply_ends_with_the_context(model_dir):
    trainer = inphase.Trainer(model_dir, device="cpu", max_length=5)
    ((reply,),) = trainer.sample([[9, 9, 9]], stop_tokens=[])
    assert (len(reply.tokens), reply.truncated) == (2, True)
    with pytest.raises(InputError, match=r"prompts\[1\] leaves no room"):
        trainer.sample([[9], [9] * 5])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "one or more dicts"),
        (ROW, {}, "one or more dicts"),
        ([[9, 10]], {}, 'must be a dict with "input_ids"'),
        ([{"input_ids": []}], {}, "is empty"),
        ([{"input_ids": [9, 288]}], {}, "has the id 288"),
        ([ROW | {"weights": [1, 1]}], {}, "has 2 values, but needs one for each of the row's 3"),
        ([ROW | {"weights": 1}], {}, "must be a list of numbers"),
        ([ROW | {"weights": [0, 1, float("nan")]}], {}, "not a finite number"),
        ([ROW | {"weight": [0, 0, 1]}], {}, 'did you mean "weights"'),
        ([ROW | {"labels": [-100, -100, 11]}], {}, "encode_rows"),
        ([ROW | {"attention_mask": [1, 1, 0]}], {}, "encode_rows"),
        ([ROW | {"attention_mask": [0, 1, 1]}], {"loss": sum}, "padded or packed"),
        ([ROW | {"position_ids": [0, 1, 0]}], {}, "padded or packed"),
        ([ROW | {"action_mask": [0, 1, 0]}], {}, 'give "weights"'),
        ([ROW | {"loss_weight": 0}], {}, 'give "weights"'),
        ([ROW | {"advantages": [0, 1, -1]}], {}, 'did you mean loss="ppo"'),
        (
            [ROW | {"advantages": [1] * 3, "rollout_log_probs": [0] * 3}],
            {"loss": "ppo"},
            "logprobs",
        ),
        ([{"input_ids": [9] * 4097}], {}, "the context is 4096"),
        (None, {}, "one or more dicts"),
        ([ROW], {"temperature": 1e-39}, "would overflow"),
        ([ROW], {"loss": "ppo"}, 'lacks "advantages"'),
        ([ROW | {"advantages": [1] * 3, "old_logprobs": [0] * 3}], {"loss": "ppo"}, "logprobs"),
        ([ROW], {"loss": "crossentropy"}, "did you mean cross_entropy"),
        ([ROW], {"eps_clip": 0.1}, "has no option eps_clip"),
        ([ROW], {"loss": "cispo", "eps_clip_c": 2}, "has no option eps_clip_c"),
        ([ROW], {"loss": "importance_sampling", "eps_clip": 0.1}, "has no option eps_clip"),
        ([ROW], {"loss": "distill"}, "unknown loss"),
        ([ROW | {"advantages": [1] * 3, "logprobs": [0, -1, 0.4]}], {"loss": "ppo"}, "at most 0"),
        ([ROW], {"temperature": -1}, "temperature must be at least 0"),
        ([ROW], {"loss": lambda logprobs: logprobs[0]}, "must return a scalar"),
        ([ROW], {"loss": lambda logprobs: logprobs[0].sum().item()}, "must return a scalar"),
        ([ROW], {"loss": lambda _: torch.ones((), requires_grad=True)}, "depends on the log-prob"),
    ],
)
def test_a_bad_call_is_refused_and_keeps_the_gradient(trainer, rows, options, message):
    trainer.forward_backward([ROW])
    norm = trainer.optim_step(0).grad_norm
    trainer.forward_backward([ROW | {"loss_mask": [1] * 3, "attention_mask": [1] * 3, "id": 7}])
    with pytest.raises(InputError, match=message):
        trainer.forward_backward(rows, **options)
    assert trainer.optim_step(0).grad_norm == norm


def test_padded_tensors_are_refused_until_they_are_encoded(trainer):
    padded = {
        "input_ids": [0, 9, 10, 11],
        "attention_mask": [0, 1, 1, 1],
        "weights": [0, 0, 0, 0.5],
    }
    padded = {key: torch.tensor(values) for key, values in padded.items()}
    with pytest.raises(InputError, match="padded or packed"):
        trainer.forward([padded])
    rows = trainer.tokenizer.encode_rows([padded])
    assert rows == trainer.tokenizer.encode_rows(rows) == [ROW | {"weights": [0, 0, 0.5]}]
    with pytest.raises(InputError, match="would not carry over"):
        trainer.tokenizer.encode_rows([padded | {"advantages": [1] * 4}])


def test_a_pass_that_was_interrupted_is_not_counted_twice(trainer, monkeypatch):
    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(trainer_module, "_backward_result", Mock(side_effect=KeyboardInterrupt))
            trainer.forward_backward([ROW])

    trainer.forward_backward([ROW])
    norm = trainer.optim_step(0).grad_norm
    interrupted()
    trainer.forward_backward([ROW])
    interrupted()
    for call in (lambda: trainer.forward_backward([ROW]), trainer.optim_step):
        with pytest.raises(InputError, match="call zero_grad"):
            call()
    trainer.zero_grad()
    interrupted()
    trainer.forward_backward([ROW])
    assert trainer.optim_step(0).grad_norm == norm


def test_a_loss_function_cannot_spoil_its_gradient(trainer):
    def meddling(logprobs):
        logprobs[0][:1] = 0
        (loss := -logprobs[0].sum()).backward(retain_graph=True)
        return loss

    trainer.forward_backward([ROW | {"weights": [0, 0, 1]}])
    norm = trainer.optim_step(0).grad_norm
    trainer.forward_backward([ROW], loss=meddling)
    assert trainer.optim_step(0).grad_norm == pytest.approx(norm, rel=1e-5)
    trainer.forward_backward([ROW])
    with pytest.raises(InputError, match="changed the weights"):
        trainer.forward_backward([ROW], loss=lambda x: trainer.optim_step(0) and x[0].sum())


def test_inference_mode_leaves_no_trace(model_dir):
    def step(trainer, model):
        replies = trainer.sample([[9]], max_new_tokens=2, seed=0)[0], model.generate([[9]], 2)
        trainer.forward_backward([ROW], loss=lambda logprobs: logprobs[0].sum())
        return replies, trainer.optim_step(0)

    with torch.inference_mode():
        both = inphase.Trainer(model_dir, device="cpu"), inphase.load(model_dir)
        inside = step(*both)
    assert step(*both) == inside


def test_an_export_needs_the_model_that_it_started_from(model_dir, make_model, tmp_path):
    (link := tmp_path / "latest").symlink_to(model_dir)
    trainer = inphase.Trainer(link, device="cpu", lora_rank=2)
    for replace in (link.unlink, lambda: link.symlink_to(make_model(seed=1))):
        replace()
        with pytest.raises(InputError, match="no longer the model that this Trainer started from"):
            trainer.export(tmp_path / "model")


def test_the_working_directory_is_not_replaced(trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (trainer.save, trainer.export):
        with pytest.raises(InputError, match="name one within"):
            call(".")


def test_a_step_needs_a_gradient(trainer):
    trainer.forward_backward([ROW])
    trainer.zero_grad()
    with pytest.raises(InputError, match="call forward_backward first"):
        trainer.optim_step(1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_schedule": "cosine"}, "loop, not of a Trainer"),
        ({"kl_loss_coef": 0.1}, "loop, not of a Trainer"),
        ({"lora_rnk": 4}, "did you mean lora_rank"),
        ({"lora_alpha": 4}, "need --lora-rank"),
        ({"tp": 2}, "needs 2 ranks"),
    ],
)
def test_options_that_it_cannot_honour_are_refused(model_dir, options, message):
    with pytest.raises(InputError, match=message):
        inphase.Trainer(model_dir, device="cpu", **options)


def test_saving_and_exporting_replace_nothing_of_the_user_s(job, trainer, tmp_path):
    inphase.train(**job, algorithm="sft")
    before = snapshot(tmp_path)
    for folder in (job["data"], job["out"], job["out"] / "checkpoints/step-000002"):
        with pytest.raises(InputError, match="is no checkpoint of a Trainer"):
            trainer.save(folder)
        with pytest.raises(InputError, match="already exists"):
            trainer.export(folder)
    assert snapshot(tmp_path) == before


def test_a_checkpoint_can_be_saved_again_and_exported_by_the_command(trainer, cli, tmp_path):
    for _ in range(2):
        trainer.forward_backward([ROW])
        trainer.optim_step(1e-2)
        trainer.save(tmp_path / "new/latest")
    assert json.loads((tmp_path / "new/latest/state.json").read_text())["updates"] == 2
    assert cli("export", tmp_path / "new/latest", out=tmp_path / "command")[0] == 0
    trainer.export(tmp_path / "method")
    ours, theirs = (
        load_file(tmp_path / each / "model.safetensors") for each in ("method", "command")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_loading_refuses_damage_and_another_model(model_dir, make_model, trainer, tmp_path):
    before = trainer.forward([ROW])
    others = {
        "which differs": inphase.Trainer(make_model(seed=1), device="cpu"),
        "--lora-rank was 2": inphase.Trainer(model_dir, device="cpu", lora_rank=2),
        "checksum": inphase.Trainer(model_dir, device="cpu"),
    }
    for message, other in others.items():
        other.forward_backward([ROW])
        other.optim_step(1e-2)
        other.save(folder := tmp_path / "checkpoint")
        if message == "checksum":
            with open(folder / "optimizer.safetensors", "r+b") as file:
                file.seek(-3, 2)
                file.write(b"bad")
        with pytest.raises(InputError, match=message):
            trainer.load(folder)
    with pytest.raises(InputError, match="no such folder"):
        trainer.load(tmp_path / "nowhere")
    assert trainer.forward([ROW]) == before
