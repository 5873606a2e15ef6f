"""The unmodified Tinker SDK trains and samples, with the numbers of peft and torch's AdamW."""

import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import peft
import pyrage
import pytest
import tinker
import torch
from engine_models import random_sequences
from engine_oracle import assert_all_close, load_oracle, next_token_logits, sequence_logprobs
from safetensors.torch import load_file
from tinker_support import (
    datum,
    forward,
    logprobs_of,
    new_client,
    rest_client,
    scored,
    teach,
    training_server,
)

SEQUENCES = random_sequences([30, 7, 80])
TOKENS = SEQUENCES[0]
PROMPT = tinker.ModelInput.from_ints(TOKENS)


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    out = tmp_path_factory.mktemp("tinker")
    with training_server(models[0], out, exact=True, max_adapters=2) as running:
        yield running


def folder_of(server, path):
    return server.out / "runs" / path.removeprefix("tinker://")


def in_peft(server, path):
    base = load_oracle(server.model)
    return peft.PeftModel.from_pretrained(base, folder_of(server, path), is_trainable=True)


def gspo(logprobs, sampled, advantages):
    mean = (logprobs - sampled)[3:].mean().detach()
    ratio = (mean + logprobs - logprobs.detach()).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.9, 1.05) * advantages)


def ppo(logprobs, sampled, advantages):
    ratio = (logprobs - sampled).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


CLIP = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.05}
LOSSES = {
    "cross_entropy": (None, lambda lp, q, a: -a * lp),
    "importance_sampling": (None, lambda lp, q, a: -(lp - q).exp() * a),
    "ppo": (None, ppo),
    "cispo": (CLIP, lambda lp, q, a: -(lp - q).exp().clamp(0.9, 1.05).detach() * a * lp),
    "dro": ({"beta": 0.3}, lambda lp, q, a: -a * lp + 0.15 * (lp - q) ** 2),
    "gspo": (CLIP, gspo),
    "custom": (None, lambda lp, q, a: (lp * a).sum().sin().expand(1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_two_steps_of_each_loss(server, name):
    config, formula = LOSSES[name]
    client = new_client(server)
    teach(client, TOKENS)
    start = client.save_weights_for_sampler("start").result().path
    client = server.service.create_training_client_from_state(start).result()
    oracle = in_peft(server, start)
    trained = {k: x for k, x in oracle.named_parameters() if x.requires_grad}
    adam = torch.optim.AdamW(trained.values(), 0.01, (0.8, 0.9), 1e-3, weight_decay=0.1)
    settings = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.1, "grad_clip_norm": 2}

    torch.manual_seed(0)
    with torch.no_grad():
        shifts = zip(sequence_logprobs(oracle, SEQUENCES), (0.2, -0.2, 0), strict=True)
        sampled = [(x + torch.randn_like(x) / 4 + shift).float() for x, shift in shifts]
    advantages = [torch.randn_like(each) for each in sampled]
    data = []
    for tokens, q, a in zip(SEQUENCES, sampled, advantages, strict=True):
        inputs = {"logprobs": q, "advantages": a}
        inputs |= (
            {"sequence_ratio_mask": (torch.arange(len(q)) >= 3).float()} if name == "gspo" else {}
        )
        data.append(
            datum(tokens, **({"weights": a} if name in ("cross_entropy", "custom") else inputs))
        )

    def loss_of(logprobs):
        return sum(
            formula(*parts).sum() for parts in zip(logprobs, sampled, advantages, strict=True)
        )

    for _ in range(2):
        if name == "custom":
            passes = [client.forward_backward_custom(data, lambda _, lp: (loss_of(lp), {}))]
        else:  # gradients add up over calls
            passes = [client.forward_backward(part, name, config) for part in (data[:1], data[1:])]
        step = client.optim_step(tinker.AdamParams(learning_rate=0.01, **settings))
        logprobs = sequence_logprobs(oracle, SEQUENCES)
        (loss := loss_of(logprobs)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), 2).item()
        adam.step()
        adam.zero_grad()
        outputs = [each.result() for each in passes]
        actual = torch.cat([row for output in outputs for row in logprobs_of(output)])
        torch.testing.assert_close(actual.double(), torch.cat(logprobs).double(), rtol=1e-4, atol=0)
        assert sum(x.metrics["loss:sum"] for x in outputs) == pytest.approx(loss.item(), abs=1e-3)
        assert step.result().metrics["unclipped_grad_l2:mean"] == pytest.approx(norm, rel=1e-3)

    saved = load_file(
        folder_of(server, client.save_state("end").result().path) / "adapter_model.safetensors"
    )
    assert any("lm_head" in key for key in saved)
    assert_all_close(
        saved, {k.replace(".default", ""): x.detach() for k, x in trained.items()}, 1e-3
    )


def test_a_refused_step_clears_the_gradient(server):
    client = new_client(server)
    with pytest.raises(tinker.RequestFailedError, match=r"learning_rate.*gradient is cleared"):
        teach(client, TOKENS, lr=-1)
    assert teach(client, TOKENS).metrics == teach(new_client(server), TOKENS).metrics


def test_a_clipped_ratio_that_overflows_has_no_gradient(server):
    client, ones = new_client(server), torch.ones(len(TOKENS) - 1)
    client.forward_backward([datum(TOKENS, logprobs=-200 * ones, advantages=ones)], "ppo")
    step = client.optim_step(tinker.AdamParams(learning_rate=0.01)).result()
    assert step.metrics["unclipped_grad_l2:mean"] == 0


def test_what_is_not_served_is_refused_by_name(server):
    path = new_client(server).save_weights_for_sampler("named").result().path
    status, answer = server.call("/v1/completions", {"model": path, "prompt": "a"})
    assert (status, answer["error"]["code"]) == (404, "model_not_found")
    assert "does not have" in str(server.call("/api/v1/sessions")[1])
    sampler = server.service.create_sampling_client(base_model=server.model).result()
    with pytest.raises(tinker.BadRequestError, match="num_samples must be from 1"):
        sampler.sample(PROMPT, 0, tinker.SamplingParams(max_tokens=1)).result()


def test_several_targets_for_each_position(server):
    client, targets = new_client(server), torch.randint(200, (len(TOKENS) - 1, 3))
    weights = torch.rand(targets.shape) * (torch.rand(targets.shape) < 0.1)
    sparse = tinker.TensorData.from_torch_sparse(weights)
    output = client.forward_backward(
        [datum(TOKENS, target_tokens=targets, weights=sparse)], "cross_entropy"
    ).result()
    with torch.no_grad():
        (logits,) = next_token_logits(load_oracle(server.model), [TOKENS])
    expected = logits.log_softmax(-1).gather(1, targets).float()
    torch.testing.assert_close(logprobs_of(output)[0], expected, rtol=1e-4, atol=0)
    assert output.metrics["loss:sum"] == pytest.approx(-(expected * weights).sum().item(), rel=1e-4)


def test_saved_weights_stay_fixed_and_the_sampler_has_the_trainers_bits(server):
    client, samplers, expected = new_client(server), [], []
    for step in range(11):  # more than are kept in memory
        teach(client, TOKENS)
        expected.append(forward(client, TOKENS))
        if step % 5:
            samplers.append(client.save_weights_and_get_sampling_client().result())
        else:
            path = client.save_weights_for_sampler(f"step-{step}").result().path
            samplers.append(server.service.create_sampling_client(model_path=path).result())
    assert expected[-1].sum() > expected[0].sum() + 10
    with ThreadPoolExecutor(len(samplers)) as threads:
        for actual, wanted in zip(
            threads.map(scored, samplers, [TOKENS] * 11), expected, strict=True
        ):
            assert actual.equal(wanted)
    group = samplers[-1].sample(PROMPT, 4, tinker.SamplingParams(max_tokens=9, stop=[])).result()
    assert len({tuple(each.tokens) for each in group.sequences}) == 4
    for each in group.sequences:
        assert (len(each.tokens), each.stop_reason) == (9, "length")
        assert forward(client, TOKENS + each.tokens)[-9:].tolist() == each.logprobs


def test_clients_side_by_side_end_as_they_would_alone(server):
    def train(index):
        client = new_client(server, seed=index, rank=2 + 17 * index, train_mlp=index != 1)
        for _ in range(3):
            sampler = client.save_weights_and_get_sampling_client().result()
            settings = tinker.SamplingParams(max_tokens=12, seed=index)
            replies = sampler.sample(PROMPT, 2, settings).result().sequences
            teach(client, TOKENS + replies[1].tokens)
        return forward(client, TOKENS).tolist()

    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(train, range(3)))
    assert together == [train(index) for index in range(3)]


def test_stops_and_the_end_of_the_prompts_scores(server):
    sampler = server.service.create_sampling_client(base_model=server.model).result()
    tokenizer = sampler.get_tokenizer()

    def reply(**settings):
        params = tinker.SamplingParams(max_tokens=40, seed=5, **settings)
        return sampler.sample(PROMPT, 1, params).result().sequences[0]

    free = reply(stop=[]).tokens
    place = next(n for n, id in enumerate(free) if n > 2 and tokenizer.decode([id]).isalnum())
    assert free.index(free[place]) == place
    for stop in ([free[place]], tokenizer.decode([free[place]])):
        assert (reply(stop=stop).tokens, reply(stop=stop).stop_reason) == (
            free[: place + 1],
            "stop",
        )
    last = sampler.compute_logprobs(PROMPT, prompt_logprobs_last_n=3).result()
    assert last == [None] * (len(TOKENS) - 3) + scored(sampler, TOKENS)[-3:].tolist()


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_download_is_pefts_folder(server, is_encrypted, tmp_path):
    client, identity = new_client(server), pyrage.x25519.Identity.generate()
    teach(client, TOKENS)
    recipients = [str(identity.to_public())] if is_encrypted else None
    path = client.save_weights_external("out", None, recipients).result().path
    rest = rest_client(server)
    for name, url in rest.get_external_weights_urls(path).result().urls.items():
        content = urllib.request.urlopen(url).read()
        plain = pyrage.decrypt(content, [identity]) if is_encrypted else content
        (tmp_path / name.removesuffix(".age")).write_bytes(plain)
    with torch.no_grad():
        oracle = peft.PeftModel.from_pretrained(load_oracle(server.model), tmp_path)
        (expected,) = sequence_logprobs(oracle, [TOKENS])
    torch.testing.assert_close(forward(client, TOKENS), expected.float(), rtol=1e-4, atol=0)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(url.replace("expires=", "expires=9"))

    assert [
        each.tinker_path for each in rest.list_checkpoints(client.model_id).result().checkpoints
    ] == [path]
    assert rest.get_training_run(client.model_id).result().lora_rank == 4
    assert client.model_id in [
        x.training_run_id for x in rest.list_training_runs().result().training_runs
    ]
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert rest.list_checkpoints(client.model_id).result().checkpoints == []


def test_a_step_after_a_failed_pass_changes_nothing(server):
    client = new_client(server)
    before = forward(client, TOKENS)
    client.forward_backward([datum(TOKENS)], "cross_entropy")
    failed = client.forward_backward([datum(TOKENS), datum([1, 9999])], "cross_entropy")
    step = client.optim_step(tinker.AdamParams())
    with pytest.raises(tinker.RequestFailedError, match="datum 1: the id 9999 is outside"):
        failed.result()
    with pytest.raises(tinker.RequestFailedError, match="repeat the step"):
        step.result()
    assert forward(client, TOKENS).equal(before)
    teach(client, TOKENS)
    assert not forward(client, TOKENS).equal(before)


ONES = torch.ones(len(TOKENS) - 1)
REFUSED = {
    "does not have 'stable_reinforce'": lambda c: c.forward([datum(TOKENS)], "stable_reinforce"),
    "needs logprobs": lambda c: c.forward([datum(TOKENS, advantages=ONES)], "ppo"),
    "and not 'mask'": lambda c: c.forward([datum(TOKENS, mask=ONES)], "cross_entropy"),
    "weights has the shape": lambda c: c.forward(
        [datum(TOKENS, weights=ONES[1:])], "cross_entropy"
    ),
    "not finite": lambda c: c.forward([datum(TOKENS, weights=ONES / 0)], "cross_entropy"),
    "no setting 'beta'": lambda c: c.forward([datum(TOKENS)], "cross_entropy", {"beta": 1}),
    "longer than the context": lambda c: c.forward([datum([1] * 5000)], "cross_entropy"),
    "no gradient to step on": lambda c: c.optim_step(tinker.AdamParams()),
    "beta1 must be": lambda c: c.optim_step(tinker.AdamParams(beta1=1)),
    "exists already": lambda c: [c.save_weights_for_sampler("a") for _ in range(2)][1],
    "does not give topk_prompt_logprobs": lambda c: (
        c.save_weights_and_get_sampling_client().result()
    ).sample(PROMPT, 1, tinker.SamplingParams(), topk_prompt_logprobs=2),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_request_is_named_and_the_client_goes_on(server, message):
    client = new_client(server)
    with pytest.raises(tinker.RequestFailedError, match=message):
        REFUSED[message](client).result()
    teach(client, TOKENS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_model": "Qwen/Qwen3-8B"}, "this server has"),
        ({"rank": 0}, "--all-weights"),
        ({"rank": 257}, "from 1 to 256"),
    ],
)
def test_a_client_that_cannot_be_served(server, options, message):
    with pytest.raises(tinker.RequestFailedError, match=message):
        server.service.create_lora_training_client(
            **{"base_model": server.model} | options
        ).result()


@pytest.mark.parametrize(
    "name", ["..", "../../escape", "/escape", "a/b", ".hidden", "a\0", "x" * 300]
)
def test_a_name_cannot_leave_the_folder(server, name):
    client = new_client(server)
    before = set(server.out.parent.rglob("*"))
    for save in (client.save_state, client.save_weights_for_sampler, client.save_weights_external):
        with pytest.raises(tinker.RequestFailedError, match="a checkpoint's name must be"):
            save(name).result()
    assert set(server.out.parent.rglob("*")) == before
    status, answer = server.call(
        "/api/v1/weights_info", {"tinker_path": f"tinker://{name}/weights/a"}
    )
    assert (status, "error" in answer) == (400, True)
