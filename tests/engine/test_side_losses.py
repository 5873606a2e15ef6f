"""The balance loss, the selection bias and the indexer loss, against float64 written out here."""

import contextlib
from collections import defaultdict

import inphase
import pytest
import torch
import torch.nn.functional as F
from edge_support import write_rows
from engine_models import CONFIGS, SPARSE, random_sequences, random_tensors, write_folder
from engine_oracle import assert_all_close, gradients_of, load_oracle, sequence_logprobs
from engine_runs import Job
from inphase import _engine, _testing
from inphase._engine import InputError, Model, Row, Tuning

PREFIX, *ENDINGS = random_sequences([21, 60, 9, 2, 30])
SEQUENCES = [PREFIX + ending for ending in ENDINGS]
ROWS = [Row(sequence) for sequence in SEQUENCES]
INPUTS = sum(len(sequence) - 1 for sequence in SEQUENCES)
SCORES = {
    "qwen3.5-moe": lambda logits: logits.softmax(1),
    "deepseek-v3.2": torch.sigmoid,
    "deepseek-v4": lambda logits: F.softplus(logits).sqrt(),
}


@contextlib.contextmanager
def watching(modules):
    """By module, the arguments and the result of each call."""
    calls = defaultdict(list)

    def note(module, args, kwargs, output):
        calls[module].append(([*args, *kwargs.values()], output))

    hooks = [module.register_forward_hook(note, with_kwargs=True) for module in modules]
    yield calls
    for hook in hooks:
        hook.remove()


def run_inputs(oracle):
    for sequence in SEQUENCES:
        oracle(torch.tensor([sequence[:-1]]), use_cache=False)


def learned_routers(oracle):
    gates = {n: x for n, x in oracle.named_modules() if n.endswith("mlp.gate")}
    return {name: gate for name, gate in gates.items() if not hasattr(gate, "tid2eid")}


def loads(oracle, name):
    """For each router: the experts' shares of the choices, and their mean probabilities."""
    routers = learned_routers(oracle)
    with watching(routers.values()) as calls:
        run_inputs(oracle)
    for key, gate in routers.items():
        logits, _, choices = map(torch.cat, zip(*(out for _, out in calls[gate]), strict=True))
        scores = SCORES[name](logits.double())
        shares = choices.flatten().bincount(minlength=8).double() / choices.numel()
        yield key, shares, (scores / scores.sum(1, keepdim=True)).mean(0)


def engine_gradients(zoo, name, **tuning):
    """In several microbatches, with the prefix shared."""
    model = Model(zoo.folder(name), zoo.device, "float32", tuning=Tuning(**tuning))
    return _testing.gradients(model, ROWS, 100, "all", len(PREFIX))


@pytest.mark.parametrize("name", SCORES)
def test_the_balance_loss_is_over_the_whole_step(zoo, device, name):
    oracle = zoo.oracle(name)
    balance = sum(8 * shares @ means for _, shares, means in loads(oracle, name))
    loss = -torch.cat(sequence_logprobs(oracle, SEQUENCES)).mean() + 3 * balance
    actual = engine_gradients(zoo, name, balance_loss_coef=3)
    assert_all_close(actual, gradients_of(loss, oracle), 1e-4)

    job = Job(zoo.folder(name), device, ROWS, steps=1, batch_size=4, balance_loss_coef=3).finish()
    assert job.metric("train/balance_loss") == pytest.approx([balance.item()], rel=1e-5)
    busiest = max(8 * shares.max().item() for _, shares, _ in loads(oracle, name))
    assert job.metric("train/expert_load_max") == pytest.approx([busiest], rel=1e-5)


@pytest.mark.parametrize("name", SPARSE)
def test_a_config_s_balance_loss_is_the_one_that_transformers_adds(device, tmp_path, name):
    config = CONFIGS[name] | {"output_router_logits": True, "router_aux_loss_coef": 3.0}
    folder = write_folder(tmp_path / "model", config, random_tensors(config))
    sequences = random_sequences([20, 20, 20])
    oracle, ids = load_oracle(folder), torch.tensor(sequences)
    targets = ids[:, 1:].contiguous()
    loss = oracle(ids[:, :-1], labels=targets, shift_labels=targets, use_cache=False).loss
    expected = gradients_of(loss, oracle)

    rows = [{"input_ids": sequence} for sequence in sequences]
    options = {"model": folder, "data": write_rows(tmp_path / "rows.jsonl", rows), "steps": 1}
    options |= {"algorithm": "sft", "device": device, "dtype": "float32", "microbatch_tokens": 20}
    (step,) = inphase.train(**options, out=tmp_path / "run", adam_beta1=0, clip_grad=0)
    total = step["train/loss"] + 3 * step.get("train/balance_loss", 0)
    assert total == pytest.approx(loss.item(), rel=1e-5)
    moments = _engine.latest_checkpoint(str(tmp_path / "run")).moments()
    routers = [f"{router}.weight" for router in learned_routers(oracle)]
    actual = {key: moments.read(f"{key}.exp_avg") for key in routers}
    assert_all_close(actual, {key: expected[key] for key in routers}, 1e-4)


@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4"])
def test_the_selection_bias_moves_against_the_load(zoo, device, name, tmp_path):
    settings = {"steps": 1, "batch_size": 4, "selection_bias_rate": 0.125}
    saved = Job(zoo.folder(name), device, ROWS, tmp_path, **settings).finish().saved()
    start = random_tensors(CONFIGS[name])
    for router, shares, _ in loads(zoo.oracle(name), name):
        key = f"{router}.e_score_correction_bias"
        assert torch.equal(saved[key], start[key] + 0.125 * (1 / 8 - shares).sign().float())


def turned(x, angles, halves=False):
    """x is [rows, heads, width]. RoPE on the last pairs, or on the halves of the first columns."""
    pairs = angles.size(1)
    turns = torch.polar(torch.ones_like(angles), angles)[:, None]
    if halves:
        z = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * turns
        return torch.cat([z.real, z.imag, x[..., 2 * pairs :]], 2)
    z = torch.complex(x[..., -2 * pairs :: 2], x[..., -2 * pairs + 1 :: 2]) * turns
    return torch.cat([x[..., : -2 * pairs], torch.view_as_real(z).flatten(2)], 2)


def v32_index(w, x, latent, angles):
    """Queries, weights and keys."""
    queries = (latent @ w["wq_b.weight"].T).unflatten(1, (-1, 16))
    keys = F.layer_norm(x @ w["wk.weight"].T, [16], w["k_norm.weight"], w["k_norm.bias"], 1e-6)
    keys = turned(keys[:, None], angles, halves=True)[:, 0]
    return turned(queries, angles, halves=True), x @ w["weights_proj.weight"].T, keys


def v4_index(w, x, latent, angles):
    values, gates = x @ w["kv_proj.weight"].T, x @ w["gate_proj.weight"].T
    gates = gates + w["position_bias"][torch.arange(len(x)) % 4]
    entries = []
    for first in range(0, len(x) - 3, 4):
        before, own = slice(max(first - 4, 0), first), slice(first, first + 4)
        pooled, logits = (torch.cat([t[before, :16], t[own, 16:]]) for t in (values, gates))
        entries.append((pooled * logits.softmax(0)).sum(0))
    keys = F.rms_norm(torch.stack(entries), [16], w["kv_norm.weight"], 1e-3)
    keys = turned(keys[:, None], angles[::4][: len(keys)])[:, 0]
    queries = (latent @ w["q_b_proj.weight"].T).unflatten(1, (-1, 16))
    return turned(queries, angles), x @ w["scorer.weights_proj.weight"].T, keys


def divergence(queries, weights, keys, attention):
    """Summed over rows. `attention` is [heads, rows, keys], and zero where nothing was picked."""
    scores = torch.einsum("th,ths->ts", weights, (queries @ keys.T).relu()) / (24 * 16) ** 0.5
    total = 0
    for own, mass in zip(scores, attention.double().sum(0), strict=True):
        teacher = mass[mass > 0] / mass.sum()
        total = total + (teacher * (teacher.log() - own[mass > 0].log_softmax(0))).sum()
    return total


@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4"])
def test_the_indexer_loss_trains_the_indexers_and_nothing_else(zoo, device, name):
    oracle = load_oracle(zoo.folder(name))
    oracle.set_attn_implementation("eager")
    is_v4 = name == "deepseek-v4"
    rotary = oracle.model.rotary_emb
    frequencies = (rotary.compress_inv_freq if is_v4 else rotary.inv_freq).double()
    modules = dict(oracle.named_modules())
    loss, leaves = 0, {}
    for key in [key for key in modules if key.endswith(".indexer")]:
        indexer, layer = modules[key], modules[key[: key.index("self_attn") + 9]]
        own = {n: x.detach().double().requires_grad_() for n, x in indexer.named_parameters()}
        leaves |= {f"{key}.{n}": x for n, x in own.items()}
        with torch.no_grad(), watching([indexer, layer]) as calls:
            run_inputs(oracle)
        for (inputs, _), (_, (_, attention)) in zip(calls[indexer], calls[layer], strict=True):
            x, latent = (each[0].double() for each in inputs[:2])
            angles = torch.outer(torch.arange(len(x)), frequencies)
            index = (v4_index if is_v4 else v32_index)(own, x, latent, angles)
            loss = loss + divergence(*index, attention[0, :, :, -len(index[2]) :]) / INPUTS
    expected = dict(zip(leaves, torch.autograd.grad(2 * loss, [*leaves.values()]), strict=True))

    actual = engine_gradients(zoo, name, indexer_loss_coef=2)
    others = {key: x.cpu() for key, x in engine_gradients(zoo, name).items()}
    assert_all_close(actual, others | expected, 1e-4)
    job = Job(zoo.folder(name), device, ROWS, steps=1, batch_size=4, indexer_loss_coef=2).finish()
    assert job.metric("train/indexer_loss") == pytest.approx([loss.item()], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("llama", "balance_loss_coef"),
        ("qwen3-moe", "selection_bias_rate"),
        ("qwen3-moe", "indexer_loss_coef"),
    ],
)
def test_an_option_that_the_model_has_no_use_for_is_refused(zoo, device, name, option):
    with pytest.raises(InputError, match=f"--{option.replace('_', '-')} needs a model with"):
        Job(zoo.folder(name), device, ROWS, **{option: 0.1})
