"""`inphase.Trainer` against transformers, torch's optimizers and the losses' formulas."""

import random

import inphase
import peft
import pytest
import torch
from engine_models import VOCABULARY, read_tensors
from engine_oracle import (
    assert_all_close,
    assert_same_bits,
    distribution,
    gradients_of,
    joined,
    load_oracle,
    next_token_logits,
    pick,
    relative_error,
    sequence_logprobs,
)
from safetensors.torch import load_file

PLAIN_SGD = {"optimizer": "sgd", "weight_decay": 0, "clip_grad": 0}


def make_rows(seed=0):
    """Two groups with one system turn, a stranger, a row within another, and one of one token."""
    rng = random.Random(seed)

    def ids(count):
        return rng.choices(range(VOCABULARY), k=count)

    system = ids(9)
    prompts = [system + ids(70)] * 3 + [system + ids(30)] * 2 + [ids(5)]
    parts = [(prompt, ids(rng.randint(1, 20))) for prompt in prompts]
    parts += [(parts[0][0][:40], []), (parts[0][0][:30], parts[0][0][30:]), (ids(1), [])]
    return [
        {
            "input_ids": prompt + reply,
            "weights": [0] * len(prompt) + [rng.choice([0, 0.5, 1, 1]) for _ in reply],
            "advantages": [0] * len(prompt) + [rng.choice([-1.5, 1])] * len(reply),
        }
        for prompt, reply in parts
    ]


ROWS = make_rows()


def column(rows, key):
    return [torch.tensor(row[key][1:], dtype=torch.double) for row in rows]


def open_trainer(zoo, name="qwen3.5", **options):
    settings = {"device": zoo.device, "dtype": "float32", "microbatch_tokens": 150}
    return inphase.Trainer(zoo.folder(name), **settings | options)


def stepped_gradient(trainer, folder):
    """What a large step of plain SGD takes off the weights."""
    trainer.save(folder / "before")
    norm = trainer.optim_step(lr=1024).grad_norm
    trainer.save(folder / "after")
    before, after = (
        load_file(folder / each / "weights.safetensors") for each in ("before", "after")
    )
    return {name: (before[name].double() - after[name]) / 1024 for name in before}, norm


def assert_same_gradient(trainer, loss, oracle, folder):
    actual, norm = stepped_gradient(trainer, folder)
    expected = gradients_of(loss, oracle)
    assert_all_close(actual, expected, 1e-4)
    assert norm == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4)


def oracle_logprobs(oracle, rows=ROWS):
    return sequence_logprobs(oracle, [row["input_ids"] for row in rows])


@pytest.mark.parametrize("name", ["qwen3.5", "llama", "qwen3-moe"])
@pytest.mark.parametrize("share_prompts", [True, False])
def test_cross_entropy_adds_up_over_calls(zoo, tmp_path, name, share_prompts):
    trainer = open_trainer(zoo, name, share_prompts=share_prompts, **PLAIN_SGD)
    logprobs = oracle_logprobs(zoo.oracle(name))
    loss = -(torch.cat(logprobs) * torch.cat(column(ROWS, "weights"))).sum()
    results = [trainer.forward_backward(ROWS[:4])]
    trainer.sample([[1, 2]], max_new_tokens=2)
    scored = trainer.forward(ROWS).logprobs
    results.append(trainer.forward_backward(ROWS[4:], loss="cross_entropy"))

    assert sum(result.loss for result in results) == pytest.approx(loss.item(), rel=1e-5)
    for actual in (scored, results[0].logprobs + results[1].logprobs):
        assert list(map(len, actual)) == list(map(len, logprobs))
        torch.testing.assert_close(joined(actual), torch.cat(logprobs), rtol=1e-4, atol=0)
    assert_same_gradient(trainer, loss, zoo.oracle(name), tmp_path)


def test_without_weights_every_token_is_trained(zoo, tmp_path):
    trainer, oracle = open_trainer(zoo, **PLAIN_SGD), zoo.oracle("qwen3.5")
    trainer.forward_backward([{"input_ids": torch.tensor(row["input_ids"])} for row in ROWS])
    assert_same_gradient(trainer, -torch.cat(oracle_logprobs(oracle)).sum(), oracle, tmp_path)


def policy_terms(name, logprobs, old, advantages, weights):
    gaps = logprobs - old
    if name == "gspo":
        gaps = gaps[weights != 0].mean().nan_to_num().expand_as(gaps) if weights.any() else gaps
    ratios = gaps.exp()
    held = ratios.clamp(0.9, 1.3)
    if name == "importance_sampling":
        return -ratios * advantages
    if name == "cispo":
        return -held.detach() * advantages * logprobs
    return torch.maximum(-ratios * advantages, -held * advantages)


@pytest.mark.parametrize("name", ["importance_sampling", "ppo", "gspo", "cispo"])
def test_the_policy_losses(zoo, tmp_path, name):
    trainer, oracle = open_trainer(zoo, **PLAIN_SGD), zoo.oracle("qwen3.5")
    sequences = [row["input_ids"] for row in ROWS]
    logits = next_token_logits(oracle, sequences)
    logprobs = [pick(distribution(x, 0.7), s[1:]) for x, s in zip(logits, sequences, strict=True)]
    noise = torch.Generator().manual_seed(0)
    shifts = [0.4 * torch.randn(len(x), generator=noise) for x in logprobs]
    old = [x.detach() + shifts[n] + (n % 3 - 1) / 2 for n, x in enumerate(logprobs)]
    rows = [row | {"logprobs": [None, *x.tolist()]} for row, x in zip(ROWS, old, strict=True)]
    columns = logprobs, old, column(ROWS, "advantages"), column(ROWS, "weights")
    loss = sum((policy_terms(name, *row) * row[-1]).sum() for row in zip(*columns, strict=True))

    bounds = {} if name == "importance_sampling" else {"eps_clip": 0.1, "eps_clip_high": 0.3}
    result = trainer.forward_backward(rows, loss=name, temperature=0.7, **bounds)
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    assert (result.metrics["train/pg_clipfrac"] > 0) == bool(bounds)
    assert_same_gradient(trainer, loss, oracle, tmp_path)


def test_with_only_advantages_it_is_the_plain_policy_gradient(zoo, tmp_path):
    trainer, oracle = open_trainer(zoo, **PLAIN_SGD), zoo.oracle("qwen3.5")
    rows = [{key: row[key] for key in ("input_ids", "advantages")} for row in ROWS]
    trainer.forward_backward(rows, loss="ppo")
    loss = -(torch.cat(oracle_logprobs(oracle)) * torch.cat(column(ROWS, "advantages"))).sum()
    assert_same_gradient(trainer, loss, oracle, tmp_path)


def test_a_custom_loss_may_couple_rows_and_train_its_own_parameters(zoo, tmp_path):
    trainer, oracle = open_trainer(zoo, **PLAIN_SGD), zoo.oracle("qwen3.5")
    betas = [torch.tensor(0.05, requires_grad=True) for _ in range(2)]

    def preference(logprobs, beta=betas[0]):
        margins = [
            logprobs[0].sum() - logprobs[1].sum(),
            logprobs[4].mean() - logprobs[3][:20].sum(),
        ]
        return -torch.nn.functional.logsigmoid(beta * torch.stack(margins)).sum()

    with torch.no_grad():
        result = trainer.forward_backward(ROWS, loss=preference)
    loss = preference(oracle_logprobs(oracle), betas[1])
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    (d_beta,) = torch.autograd.grad(loss, betas[1], retain_graph=True)
    assert betas[0].grad.item() == pytest.approx(d_beta.item(), rel=1e-4)
    assert_same_gradient(trainer, loss, oracle, tmp_path)


def test_steps_of_adamw_and_their_export(zoo, tmp_path):
    trainer = open_trainer(zoo, adam_eps=1e-3, weight_decay=0, clip_grad=2, lr=1e-3)
    oracle = load_oracle(zoo.folder("qwen3.5"))
    optimizer = torch.optim.AdamW(oracle.parameters(), eps=1e-3, weight_decay=0)
    for rate, rows in ((None, ROWS), (3e-3, make_rows(1))):
        trainer.forward_backward(rows)
        trainer.optim_step(rate)
        optimizer.zero_grad()
        weights = torch.cat(column(rows, "weights"))
        (-(torch.cat(oracle_logprobs(oracle, rows)) * weights).sum()).backward()
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 2)
        optimizer.param_groups[0]["lr"] = rate or 1e-3
        optimizer.step()
    trainer.export(tmp_path / "model")
    assert_all_close(load_oracle(tmp_path / "model").state_dict(), oracle.state_dict(), 1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_an_adapter_is_exported_merged_or_alone(zoo, tmp_path):
    trainer = open_trainer(zoo, lora_rank=4)
    before = joined(trainer.forward(ROWS).logprobs)
    for _ in range(2):
        trainer.forward_backward(ROWS)
        trainer.optim_step(1e-2)
    trainer.export(tmp_path / "merged")
    trainer.export(tmp_path / "alone", merge=False)
    trained = joined(trainer.forward(ROWS).logprobs)
    assert relative_error(trained, before) > 1e-2
    adapted = peft.PeftModel.from_pretrained(load_oracle(zoo.folder("qwen3.5")), tmp_path / "alone")
    for oracle in (load_oracle(tmp_path / "merged"), adapted):
        assert relative_error(trained, torch.cat(oracle_logprobs(oracle))) < 1e-5


def rl_step(trainer, prompts):
    groups = trainer.sample(prompts, n=3, max_new_tokens=[5, 70], temperature=0.8)
    pairs = [(p, reply) for p, group in zip(prompts, groups, strict=True) for reply in group]
    rows = [
        {
            "input_ids": prompt + reply.tokens,
            "advantages": [0] * len(prompt) + [reply.tokens[0] % 2 - 0.5] * len(reply.tokens),
            "logprobs": [0] * len(prompt) + reply.logprobs,
        }
        for prompt, reply in pairs
    ]
    result = trainer.forward_backward(rows, loss="ppo", temperature=0.8)
    trainer.optim_step(1e-3)
    return pairs, result


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_in_exact_mode_it_is_on_policy_and_resumes_bit_for_bit(zoo, device, tmp_path, lora_rank):
    name, dtype = ("wide-qwen3.5", "bfloat16") if device == "cuda" else ("qwen3.5", "float32")
    prompts = [ROWS[0]["input_ids"], ROWS[3]["input_ids"]]
    first, second = (
        open_trainer(zoo, name, dtype=dtype, exact=True, lora_rank=lora_rank) for _ in range(2)
    )
    earliest, _ = rl_step(first, prompts)
    first.save(tmp_path / "checkpoint")
    pairs, result = rl_step(first, prompts)
    for (prompt, reply), logprobs in zip(pairs, result.logprobs, strict=True):
        assert logprobs[len(prompt) - 1 :] == reply.logprobs
    assert [reply.tokens for _, reply in pairs] != [reply.tokens for _, reply in earliest]

    second.forward_backward(ROWS)  # loading drops this gradient
    second.load(tmp_path / "checkpoint")
    assert second.updates == 1
    assert rl_step(second, prompts) == (pairs, result)
    for trainer, folder in ((first, "first"), (second, "second")):
        trainer.export(tmp_path / folder, dtype="float32")
    assert_same_bits(read_tensors(tmp_path / "first"), read_tensors(tmp_path / "second"))


def test_a_gradient_that_is_not_finite_changes_nothing(zoo, capsys):
    trainer = open_trainer(zoo)
    before = trainer.forward(ROWS)
    trainer.forward_backward(ROWS, loss=lambda logprobs: logprobs[0].sum() * torch.nan)
    assert trainer.optim_step(1e-2).skipped
    assert "skipped" in capsys.readouterr().err
    assert (trainer.updates, trainer.forward(ROWS)) == (0, before)
