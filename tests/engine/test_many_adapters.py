"""Several adapters in one batch: each gives peft's numbers, whatever the others do."""

import peft
import pytest
import torch
from engine_models import random_sequences
from engine_oracle import (
    assert_all_close,
    assert_as_good,
    assert_same_bits,
    joined,
    linear_layers,
    sequence_logprobs,
)
from inphase import _engine
from safetensors.torch import load_file

# Ranks and targets. The first adapts everything, and the last needs wider slots than the others.
KINDS = [(3, None), (8, ["o_proj", "v_proj"]), (40, ["q_proj", "k_proj", "lm_head"])]
PROMPT = random_sequences([150])[0]
ADAM = _engine.AdamW(0, 0, 1e30, 0, 0)  # its first moment is the gradient, and nothing moves


def with_peft(zoo, name, index, folder, dtype=torch.float32):
    torch.manual_seed(index)
    oracle = zoo.oracle.__wrapped__(name)
    rank, targets = KINDS[index]
    targets = targets or [*linear_layers(oracle), "lm_head"]
    model = peft.get_peft_model(
        oracle, peft.LoraConfig(r=rank, lora_alpha=5, target_modules=targets)
    )
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            parameter.data = (torch.randn_like(parameter) / 8).bfloat16().float()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.to(dtype)


class Setup:
    def __init__(self, zoo, name, root, dtype="float32", exact=False):
        self.model = _engine.Model(
            zoo.folder(name), zoo.device, dtype, exact=exact, many_adapters=True
        )
        self.root = root
        self.oracles = [with_peft(zoo, name, n, root / str(n)) for n in range(len(KINDS))]
        self.states = [_engine.AdapterState.read(self.model, str(root / str(n))) for n in range(3)]
        self.fixed = [state.fixed(self.model) for state in self.states]

    def service(self, most=8):
        return _engine.Service(self.model, 512, _engine.SamplingOptions(cache_bytes=2**27), most)

    def train(self, indices, backward=True, tokens=200):
        """For each adapter: its log-probabilities on its own sequences, and its gradient."""
        trained = [_engine.TrainedAdapter(self.model, self.states[n]) for n in indices]
        loss = _engine.DatumLoss("cross_entropy")
        requests = [
            _engine.DatumRequest([*map(datum, sequences_of(n))], loss, adapter)
            for n, adapter in zip(indices, trained, strict=True)
        ]
        results = _engine.run_on_adapters(self.model, requests, backward, tokens)
        gradients = [self._gradient(each) if backward else None for each in trained]
        return [(result.logprobs, x) for result, x in zip(results, gradients, strict=True)]

    def _gradient(self, adapter):
        adapter.park()  # the gradient moves with it
        assert adapter.update(0, ADAM).applied
        adapter.state(True).write(str(self.root / "state"), self.model, "")
        moments = load_file(self.root / "state/optimizer.safetensors")
        return {k.removesuffix(".exp_avg"): x for k, x in moments.items() if k.endswith("exp_avg")}


def sequences_of(index):
    return random_sequences([70 + index, 9, 33], seed=index)


def datum(sequence):
    ones = torch.ones(len(sequence) - 1)
    return _engine.Datum(sequence[:-1], [], sequence[1:], ones, ones, ones, ones)


def peft_gradient(oracle, sequences):
    named = {k: x for k, x in oracle.named_parameters() if "lora_" in k}
    logprobs = torch.cat(sequence_logprobs(oracle, sequences))
    gradients = torch.autograd.grad(-logprobs.sum(), list(named.values()))
    names = (k.removeprefix("base_model.model.").removeprefix("model.") for k in named)
    return logprobs.detach(), {
        k.replace(".default", ""): x for k, x in zip(names, gradients, strict=True)
    }


def sample(service, adapters, length=20):
    """One reply to the same prompt with each, and the prompt's log-probabilities."""
    options = _engine.SamplingOptions(max_new_tokens=length, seed=3)
    waiting, places, ended = list(enumerate(adapters)), {}, 0
    replies = [{"tokens": [], "logprobs": [], "prompt": []} for _ in adapters]
    while ended < len(adapters):
        while (
            waiting and (id := service.submit(PROMPT, options, 140, [], waiting[0][1])) is not None
        ):
            places[id] = waiting.pop(0)[0]
        for progress in service.run(0.001):
            own = replies[places[progress.id]]
            own["tokens"] += progress.reply.tokens
            own["logprobs"] += progress.reply.logprobs
            own["prompt"] += progress.prompt_logprobs
            own["reused"] = progress.reused_tokens
            ended += progress.reply.ended
    return replies


@pytest.mark.parametrize("name", ["qwen3.5", "llama-biases", "qwen3-next"])
def test_a_shared_batch_gives_each_adapter_pefts_gradient(zoo, name, tmp_path):
    setup = Setup(zoo, name, tmp_path)
    scored = setup.train([0, 1, 2], backward=False)
    for index, (logprobs, gradient) in enumerate(setup.train([0, 1, 2])):
        expected, expected_gradient = peft_gradient(setup.oracles[index], sequences_of(index))
        for actual in (logprobs, scored[index][0]):
            torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=0)
        assert_all_close(gradient, expected_gradient, 1e-4)


@pytest.mark.parametrize("most", [8, 2, 1])
@torch.no_grad()
def test_each_reply_is_sampled_with_its_own_adapter(zoo, most, tmp_path):
    setup = Setup(zoo, "qwen3.5", tmp_path)
    service, oracles = setup.service(most), [*setup.oracles, zoo.oracle("qwen3.5")]
    for reused in (0, 128):  # the prefix cache must tell the adapters apart
        for reply, oracle in zip(sample(service, [*setup.fixed, None]), oracles, strict=True):
            (expected,) = sequence_logprobs(oracle, [PROMPT + reply["tokens"]])
            actual = joined([reply["prompt"], reply["logprobs"]])
            torch.testing.assert_close(actual, expected[140:].double(), rtol=1e-4, atol=0)
            assert reply["reused"] in (0, reused)
        assert reply["reused"] == reused


def test_exact_numbers_do_not_depend_on_the_other_adapters(zoo, tmp_path, kernels_only):
    setup = Setup(zoo, "wide-qwen3.5", tmp_path, "bfloat16", exact=True)
    together = sample(setup.service(), [*setup.fixed, None] * 3, 70)
    trained_together = setup.train([0, 1, 2])
    scored_together = setup.train([0, 1, 2], backward=False)
    for index, fixed in enumerate(setup.fixed):
        (alone,) = sample(setup.service(), [fixed], 70)
        assert alone | {"reused": 0} == together[index] | {"reused": 0}
        ((logprobs, gradient),) = setup.train([index])
        assert logprobs.equal(trained_together[index][0])
        assert logprobs.equal(scored_together[index][0])
        assert_same_bits(gradient, trained_together[index][1])

        adapter = _engine.TrainedAdapter(setup.model, setup.states[index])
        data, loss = [datum(PROMPT + alone["tokens"])], _engine.DatumLoss("cross_entropy")
        request = _engine.DatumRequest(data, loss, adapter)
        (result,) = _engine.run_on_adapters(setup.model, [request], False, 4096)
        assert result.logprobs[140:].tolist() == alone["prompt"] + alone["logprobs"]


def test_bfloat16_is_as_near_to_float32_as_peft(zoo, tmp_path, kernels_only):
    setup = Setup(zoo, "wide-qwen3.5", tmp_path, "bfloat16")
    replies, trained = sample(setup.service(), setup.fixed, 100), setup.train([0, 1, 2])
    for index, exact in enumerate(setup.oracles):
        rounded = with_peft(zoo, "wide-qwen3.5", index, tmp_path / "again", torch.bfloat16)
        with torch.no_grad():
            whole = [PROMPT + replies[index]["tokens"]]
            expected = [sequence_logprobs(x, whole)[0][149:] for x in (rounded, exact)]
        assert_as_good(joined([replies[index]["logprobs"]]), *expected)
        gradients = [peft_gradient(x, sequences_of(index))[1] for x in (rounded, exact)]
        flat = (
            torch.cat([each[key].flatten().double() for key in gradients[0]])
            for each in (trained[index][1], *gradients)
        )
        assert_as_good(*flat)


def test_what_cannot_share_a_model_is_refused(zoo, tmp_path):
    with pytest.raises(_engine.InputError, match="sparse attention"):
        _engine.Model(zoo.folder("deepseek-v3.2"), "cpu", "float32", many_adapters=True)
    setup = Setup(zoo, "qwen3.5", tmp_path)
    other = _engine.Model(zoo.folder("llama"), "cpu", "float32", many_adapters=True)
    with pytest.raises(_engine.InputError, match="where this model takes none"):
        _engine.AdapterState.read(other, str(tmp_path / "0"))
    with pytest.raises(_engine.InputError, match="another model"):
        _engine.TrainedAdapter(other, setup.states[0])
