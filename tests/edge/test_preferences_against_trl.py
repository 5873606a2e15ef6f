"""TRL's trainers, given the same folder and rows, have the same losses and take the same steps."""

import datasets
import inphase
import pytest
import torch
import transformers
import trl
from edge_support import assistant, published_template, user, write_rows
from engine_models import read_tensors
from engine_oracle import assert_all_close
from trl.experimental.cpo import CPOConfig, CPOTrainer

TEXTS = [
    ("Name a colour.", "Blue, like the sky.", "No."),
    ("2+2?", "4", "It might be five or so."),
    ("Say hello", "hello", "hello hello hello"),
    ("Is it raining in the hills today?", "Yes.", "Yes, no, yes."),
]
CHATS = [
    {"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]} for p, c, r in TEXTS
]
WHOLE_CHATS = [{side: x["prompt"] + x[side] for side in ("chosen", "rejected")} for x in CHATS]
PLAIN = [{"prompt": p, "chosen": f" {c}", "rejected": f" {r}"} for p, c, r in TEXTS]
VERDICTS = [
    {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
    for row, side in zip(CHATS, ("chosen", "rejected", "chosen", "chosen"), strict=True)
]
LR, STEPS = 0.02, 3
OURS = {"optimizer": "sgd", "lr": LR, "weight_decay": 0, "clip_grad": 0, "shuffle": False}
OURS |= {"batch_size": 4, "steps": STEPS, "microbatch_tokens": 100, "dtype": "float32"}
THEIRS = {"optim": "sgd", "learning_rate": LR, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
THEIRS |= {"per_device_train_batch_size": 4, "max_steps": STEPS, "logging_steps": 1}
THEIRS |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
THEIRS |= {"gradient_checkpointing": False, "train_sampling_strategy": "sequential"}

# TRL's trainer, its settings, the rows, and our options.
CASES = {
    "dpo": ("DPO", {"beta": 0.3}, CHATS, {"beta": 0.3}),
    "plain text": ("DPO", {}, PLAIN, {"apply_chat_template": False}),
    "implicit prompt": ("DPO", {}, WHOLE_CHATS, {}),
    "ipo": ("DPO", {"loss_type": ["ipo"], "beta": 1.0}, CHATS, {"dpo_loss": "ipo", "beta": 1.0}),
    "sft term": (
        *("DPO", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]}),
        *(CHATS, {"sft_loss_coef": 0.4}),
    ),
    "simpo": (
        "CPO",
        {"loss_type": "simpo", "beta": 2.0, "label_smoothing": 0.1, "cpo_alpha": 0.3},
        *(PLAIN, {"dpo_loss": "simpo", "label_smoothing": 0.1, "sft_loss_coef": 0.3}),
    ),
    "kto": ("KTO", {"undesirable_weight": 1.7}, VERDICTS, {"undesirable_weight": 1.7}),
    "reward model": (
        *("Reward", {"center_rewards_coefficient": 0.05}),
        [row | {"margin": index / 4} for index, row in enumerate(CHATS)],
        {"center_rewards_coef": 0.05},
    ),
    "reward model on plain text": ("Reward", {}, PLAIN, {"apply_chat_template": False}),
}
ALGORITHMS = {"DPO": "dpo", "CPO": "dpo", "KTO": "kto", "Reward": "reward-model"}


def trl_trainer(kind, settings, rows, folder, out):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if kind == "Reward":
        classes = transformers.AutoModelForSequenceClassification
        model = classes.from_pretrained(folder, num_labels=1)
        torch.nn.init.zeros_(model.score.weight)
        return trl.RewardTrainer(model, trl.RewardConfig(out, **THEIRS | settings), **data)
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    if kind == "CPO":
        tokenizer.pad_token, tokenizer.bos_token = tokenizer.eos_token, None
        return CPOTrainer(model, CPOConfig(out, **THEIRS | settings), **data)
    config = getattr(trl, f"{kind}Config")(out, **THEIRS | settings)
    return getattr(trl, f"{kind}Trainer")(model, reference, config, **data)


def assert_same_run(case, folder, tmp_path, device):
    kind, settings, rows, options = CASES[case]
    options = options | {"algorithm": ALGORITHMS[kind], "device": device}
    options |= {"apply_chat_template": False} if kind == "CPO" else {}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    ours = inphase.train(model=folder, data=data, out=tmp_path / "run", **OURS | options)
    trainer = trl_trainer(kind, settings, rows, folder, tmp_path / "trl")
    before = {name: x.clone() for name, x in trainer.model.state_dict().items()}
    trainer.train()

    for own, theirs in zip(ours, trainer.state.log_history[:STEPS], strict=True):
        names = {"loss", *(name for name in theirs if f"train/{name}" in own)} - {"grad_norm"}
        assert {name: own[f"train/{name}"] for name in names} == pytest.approx(
            {name: theirs[name] for name in names}, rel=1e-4, abs=2e-5
        )
    after, exported = trainer.model.state_dict(), read_tensors(tmp_path / "run/model")
    assert ours[-1]["train/loss"] < ours[0]["train/loss"]
    # Float32 weights hold a small change to only a few digits.
    changes = {name: after[name] - before[name] for name in exported}
    visible = {n: x for n, x in changes.items() if x.norm() > 1e-4 * before[n].norm()}
    assert len(visible) > len(changes) / 2
    assert_all_close({name: exported[name] - before[name] for name in visible}, visible, 1e-3)


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize("case", CASES)
def test_three_steps_are_trls(case, model_dir, tmp_path, device):
    assert_same_run(case, model_dir, tmp_path, device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "llama3_1"])
def test_a_published_template_gives_trls_tokens(name, make_model, tmp_path, device):
    assert_same_run("dpo", make_model(template=published_template(name)), tmp_path, device)
