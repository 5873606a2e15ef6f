"""Speculation changes no reply, and the MTP head computes and learns what its formula says."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
from engine_models import CONFIGS, SPARSE_CACHES, random_sequences, read_tensors, write_folder
from engine_oracle import assert_all_close, load_oracle, next_token_logits
from engine_runs import Job
from inphase import _testing
from inphase._engine import InputError, Model, Row, SamplingOptions, Tuning

PROMPTS = [Row(prompt * 3) for prompt in random_sequences([1, 7, 20, 21, 44])]
CYCLE = [5, 9, 2, 9, 9, 7, 1]
CYCLES = [Row((CYCLE * 8)[start:]) for start in range(7)]
HEAD = Tuning(has_mtp_head=True)


@pytest.fixture(scope="module")
def with_head(zoo, tmp_path_factory):
    """The zoo's model, with a random MTP head beside its own tensors."""

    @functools.cache
    def make(name):
        root = tmp_path_factory.mktemp("mtp")
        Model(zoo.folder(name), "cpu", "float32", 0, tuning=HEAD).export(str(root / "drawn"))
        torch.manual_seed(0)
        head = {
            key: torch.randn(x.shape) / (x.size(-1) ** 0.5 if x.ndim > 1 else 4)
            for key, x in read_tensors(root / "drawn").items()
            if key.startswith("mtp.")
        }
        tensors = read_tensors(zoo.root / name) | head
        return write_folder(root / "model", CONFIGS[name], tensors)

    return make


def assert_same_replies(model, prompts, speculation, **options):
    plain = model.generate(prompts, SamplingOptions(**options))
    replies = model.generate(prompts, SamplingOptions(**options, **speculation))
    assert [(r.tokens, r.truncated) for r in replies] == [(r.tokens, r.truncated) for r in plain]
    for reply, expected in zip(replies, plain, strict=True):
        assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    return sum(r.accepted for r in replies), sum(r.drafted for r in replies)


@pytest.mark.parametrize("batch", [0, 3, 64], ids=["timed", "in the tail", "always"])
@pytest.mark.parametrize("temperature", [0, 0.4])
@pytest.mark.parametrize("name", ["llama", "qwen3.5", *SPARSE_CACHES])
@pytest.mark.mostly_slow(quick=3)
def test_lookup_changes_no_reply(zoo, name, temperature, batch):
    options = {"temperature": temperature, "top_k": 3, "max_new_tokens": 90, "group_size": 2}
    prompts = [Row(row.tokens, max_new_tokens=20 + 25 * n) for n, row in enumerate(PROMPTS)]
    speculation = {"speculate": "ngram", "draft_batch": batch}
    accepted, drafted = assert_same_replies(zoo.load(name), prompts, speculation, **options)
    if batch == 64:
        assert accepted < drafted or temperature == 0
        assert accepted > 0 or name in SPARSE_CACHES


@pytest.mark.parametrize("batch", [0, 3, 64])
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
@pytest.mark.mostly_slow(quick=3)
def test_the_head_changes_no_reply(with_head, device, name, batch):
    model = Model(with_head(name), device, "float32", tuning=HEAD)
    options = {"max_new_tokens": 70, "stop_tokens": [3], "group_size": 2, "max_sequences": 6}
    speculation = {"speculate": "mtp", "draft_batch": batch}
    assert assert_same_replies(model, PROMPTS, speculation, **options)[1] > 0


def test_auto_takes_plain_steps_without_decode_kernels(zoo):
    speculation = {"speculate": "auto", "draft_batch": 8}
    assert assert_same_replies(zoo.load("qwen3.5"), PROMPTS, speculation, temperature=0) == (0, 0)


def test_a_groups_other_replies_are_drafts(zoo):
    """With one seat, the second greedy reply can copy all of the first."""
    options = {"temperature": 0, "group_size": 2, "max_sequences": 1, "max_new_tokens": 40}
    sampling = SamplingOptions(speculate="ngram", draft_batch=1, **options)
    first, second = zoo.load("qwen3.5").generate([Row([3, 1, 4])], sampling)
    assert (second.accepted, second.drafted, first.accepted < 20) == (30, 30, True)


@pytest.mark.slow
def test_a_head_drafts_a_large_vocabularys_rare_tokens_once_it_has_seen_them(device, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3.5"] | {"vocab_size": 66_000}))
    cycle = [65_000, 9, 40_000, 50_000, 7]
    rows = [Row((cycle * 4)[start:]) for start in range(5)]
    options = {"random_weights": True, "mtp_loss_coef": 1.0, "lr": 0.03, "batch_size": 5}
    Job(str(tmp_path), device, rows, tmp_path / "run", steps=40, **options).finish()
    model = Model(str(tmp_path / "run/model"), device, "float32", tuning=HEAD)
    # The text stays too short for n-grams to help.
    sampling = {"temperature": 0, "max_new_tokens": 10}
    speculation = {"speculate": "mtp", "draft_batch": 1, "draft_tokens": 1}
    assert assert_same_replies(model, [Row(cycle)], speculation, **sampling) == (5, 5)


def test_exact_mode_keeps_every_bit(zoo, device):
    if device != "cpu":
        pytest.skip("a GPU's exact mode refuses speculation")
    model = Model(zoo.folder("qwen3.5"), device, "float32", exact=True)
    options = SamplingOptions(temperature=0.2, speculate="ngram", draft_batch=8)
    for row, reply in zip(PROMPTS, model.generate(PROMPTS, options), strict=True):
        assert reply.logprobs == model.logprobs([row.tokens + reply.tokens], 0.2)[0][-64:]


@pytest.mark.slow
def test_sampled_pairs_follow_the_models_distribution(zoo):
    """The draft is the likeliest pair, which a wrong rule of acceptance would favour."""
    model, oracle, count = zoo.load("qwen3.5"), zoo.oracle("qwen3.5"), 4000
    for first in range(96):
        prompt = [first, 8, 4, 4, 4, 4]
        (greedy,) = model.generate([Row(prompt)], SamplingOptions(temperature=0, max_new_tokens=1))
        prompt = [first, 4, 4, greedy.tokens[0], 9, 4, 4]
        sequences = [[*prompt, token, 0] for token in range(96)]
        with torch.no_grad():
            logits = torch.stack(next_token_logits(oracle, sequences)) / 0.6
        chances = logits[0, -2].softmax(0)[:, None] * logits[:, -1].softmax(1)
        if 0.1 < chances[greedy.tokens[0]].sum() < 0.9:
            break
    options = {"group_size": count, "max_new_tokens": 2, "temperature": 0.6, "draft_batch": 256}
    replies = model.generate([Row(prompt)], SamplingOptions(speculate="ngram", **options))
    assert 0.05 * count < sum(reply.accepted for reply in replies) < 0.95 * count
    seen = torch.zeros_like(chances)
    for reply in replies:
        seen[tuple(reply.tokens)] += 1
    common = chances * count >= 5
    observed, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (seen, chances))
    chi_square = ((observed - expected * count) ** 2 / (expected * count)).sum()
    assert torch.special.gammaincc(common.sum() / 2, chi_square / 2) > 1e-3


def draft_from_text(history, count):
    """What has followed the last 16 tokens, by a running majority vote, overrules the head."""
    text = list(history)
    for _ in range(count):
        winner, lead = None, 0
        for place in range(16, len(history)):
            if history[place - 16 : place] == text[-16:]:
                lead += 1 if history[place] == winner else -1
                winner, lead = (winner, lead) if lead > 0 else (history[place], 1)
        if winner is None:
            break
        text.append(winner)
    return text[len(history) :]


class ReferenceHead(torch.nn.Module):
    """transformers has no MTP, but its one-layer model is the head's layer and last norm."""

    def __init__(self, folder, tensors):
        super().__init__()
        self.trunk = load_oracle(folder).requires_grad_(False)
        config = copy.deepcopy(self.trunk.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.mtp = type(self.trunk.model)(config)
        del self.mtp.embed_tokens
        self.mtp.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.mtp.pre_fc_norm_embedding = copy.deepcopy(self.mtp.norm)
        self.mtp.pre_fc_norm_hidden = copy.deepcopy(self.mtp.norm)
        self.mtp.load_state_dict({k[4:]: x for k, x in tensors.items() if k.startswith("mtp.")})

    def outputs(self, hidden, next_tokens):
        embedded = self.mtp.pre_fc_norm_embedding(self.trunk.model.embed_tokens(next_tokens))
        merged = self.mtp.fc(torch.cat([embedded, self.mtp.pre_fc_norm_hidden(hidden)], 1))
        return self.mtp(inputs_embeds=merged[None], use_cache=False).last_hidden_state[0]

    def hidden(self, tokens):
        return self.trunk.model(tokens[None], use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def draft(self, history, count):
        tokens = torch.tensor(history)
        hidden = self.hidden(tokens[:-1])
        from_text = draft_from_text(history, count)
        for depth in range(count):
            last = self.outputs(hidden, tokens[1:])[-1:]
            hidden = torch.cat([hidden, last])
            guess = from_text[depth : depth + 1] or self.trunk.lm_head(last).argmax(1).tolist()
            tokens = torch.cat([tokens, torch.tensor(guess)])
        return tokens[len(history) :].tolist()


def test_the_heads_gradient_is_its_formulas_and_reaches_nothing_else(with_head, device):
    folder, sequences = with_head("qwen3.5"), random_sequences([30, 2, 70, 3])
    masks = [[0] * 12 + [1] * 18, [0, 1], [1, 1, 0, 1, 1] * 14, [0, 1, 1]]
    rows = [Row(*pair) for pair in zip(sequences, masks, strict=True)]
    model = Model(folder, device, "float32", tuning=Tuning(has_mtp_head=True, mtp_loss_coef=0.3))
    ours = _testing.gradients(model, rows, microbatch_tokens=80)

    reference = ReferenceHead(folder, read_tensors(Path(folder)))
    loss = 0
    for sequence, mask in zip(sequences[::2] + sequences[3:], masks[::2] + masks[3:], strict=True):
        tokens = torch.tensor(sequence)
        logits = reference.trunk.lm_head(
            reference.outputs(reference.hidden(tokens[:-2]), tokens[1:-1])
        )
        losses = torch.nn.functional.cross_entropy(logits, tokens[2:], reduction="none")
        loss = loss + (losses * torch.tensor(mask[2:])).sum()
    (0.3 * loss / sum(sum(mask[1:]) for mask in masks)).backward()
    expected = {name: x.grad for name, x in reference.named_parameters() if x.requires_grad}
    assert_all_close(
        ours, _testing.gradients(Model(folder, device, "float32"), rows, 80) | expected, 1e-4
    )


def test_a_trained_head_drafts_as_its_formula_does(with_head, device, tmp_path):
    options = {"mtp_loss_coef": 1.0, "batch_size": 7, "lr": 1e-2, "microbatch_tokens": 500}
    job = Job(with_head("qwen3.5"), device, CYCLES, tmp_path, steps=25, **options).finish()
    assert job.metric("train/mtp_loss")[-1] < job.metric("train/mtp_loss")[0] / 3
    folder = str(tmp_path / "model")
    model = Model(folder, device, "float32", tuning=HEAD)
    reference = ReferenceHead(folder, read_tensors(tmp_path / "model"))
    prompt, limit = CYCLE * 7, 40
    settings = {"max_new_tokens": limit, "temperature": 1.5, "speculate": "mtp", "draft_batch": 4}
    replies = model.generate([Row(prompt)] * 4, SamplingOptions(**settings))
    # A fifth reply keeps the batch too large at first, so the head must catch up.
    rows = [*[Row(prompt)] * 4, Row(prompt, max_new_tokens=20)]
    replies += model.generate(rows, SamplingOptions(**settings, prefill_tokens=30))[:4]
    for reply, done in zip(replies, [0] * 4 + [20] * 4, strict=True):
        accepted = drafted = lag = 0
        while done < limit:
            room = min(3, 63 - (len(prompt) + done - 1) % 64, limit - done - 1) * (lag < 8)
            draft = reference.draft(prompt + reply.tokens[:done], room)
            right = next((n for n in range(room) if draft[n] != reply.tokens[done + n]), room)
            lag = (lag + right + 1) * (right < room)
            done, accepted, drafted = done + right + 1, accepted + right, drafted + room
        assert (reply.accepted, reply.drafted) == (accepted, drafted)
    assert 0.1 < sum(r.accepted for r in replies) / sum(r.drafted for r in replies) < 1


def test_a_run_may_begin_and_cease_to_draft_when_it_resumes(with_head, device, tmp_path):
    folder = with_head("qwen3.5")
    for steps, method in enumerate(["none", "mtp", "none"], start=1):
        job = Job(folder, device, CYCLES, tmp_path, steps=steps, speculate=method)
        assert job.engine.step == steps - 1
        job.finish()
        before, after = read_tensors(Path(folder)), read_tensors(tmp_path / "model")
        assert all(after[key].equal(x) for key, x in before.items() if key.startswith("mtp."))


def test_a_run_that_only_drafts_leaves_the_head_alone(with_head, device, tmp_path):
    folder = with_head("qwen3.5")
    options = {"algorithm": "grpo", "speculate": "mtp", "draft_batch": 16, "weight_decay": 0.5}
    job = Job(folder, device, PROMPTS, tmp_path, kl_loss_coef=0.1, **options).finish()
    assert max(job.metric("train/train_rollout_logprob_abs_diff")) < 1e-4
    assert min(job.metric("rollout/spec_accept_length")) >= 1
    before, after = read_tensors(Path(folder)), read_tensors(tmp_path / "model")
    assert {name for name in before if before[name].equal(after[name])} == {
        name for name in before if name.startswith("mtp.")
    }


@pytest.mark.parametrize(
    ("name", "message"), [("qwen3.5", "holds no MTP head"), ("llama", "has no MTP head")]
)
def test_a_missing_head_is_refused(zoo, device, name, message):
    with pytest.raises(InputError, match=message):
        Model(zoo.folder(name), device, "float32", tuning=HEAD)


@pytest.mark.parametrize("key", ["mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"])
def test_another_kind_of_head_is_refused_only_when_it_is_wanted(key, tmp_path):
    config = CONFIGS["qwen3.5"] | {key: 2 if "layers" in key else True}
    folder = write_folder(tmp_path / "model", config)
    Model(folder, "cpu", "float32", 0)
    with pytest.raises(InputError, match=f"'{key}'"):
        Model(folder, "cpu", "float32", 0, tuning=HEAD)
