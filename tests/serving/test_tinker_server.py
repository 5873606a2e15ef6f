"""The training server under retries, crashes and limits; all weights; and adapters by name."""

import json
import time
import urllib.request

import openai
import pytest
import tinker
import torch
from engine_models import random_sequences
from engine_oracle import load_oracle, sequence_logprobs
from serving_support import running
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker_support import datum, forward, new_client, rest_client, scored, teach, training_server

(TOKENS,) = random_sequences([30])
pytestmark = pytest.mark.slow


def test_requests_are_applied_once_and_in_order(models, tmp_path):
    with training_server(models[0], tmp_path) as server:
        usual, model = new_client(server), new_client(server).model_id
        teach(usual, TOKENS, steps=2)

        def train(number):
            work = tinker.types.ForwardBackwardInput([datum(TOKENS)], "cross_entropy")
            request = tinker.types.ForwardBackwardRequest(
                forward_backward_input=work, model_id=model, seq_id=number
            )
            body = forward_backward_request_to_proto(request).SerializeToString()
            return server.call("/api/v1/forward_backward", body)[1]["request_id"]

        def step(number):
            body = {"model_id": model, "seq_id": number, "adam_params": {"learning_rate": 0.01}}
            return server.call("/api/v1/optim_step", body)[1]["request_id"]

        save = {"model_id": model, "seq_id": 5, "path": "end"}
        saved = server.call("/api/v1/save_weights_for_sampler", save)[1]
        ids = [step(4), step(2), train(3), step(2), train(1), train(1)]
        path = server.call("/api/v1/retrieve_future", saved)[1]["path"]
        assert [step(2), train(3)] == ids[1:3]
        assert server.call("/api/v1/retrieve_future", saved)[1]["path"] == path
        server.call("/api/v1/save_weights", save | {"seq_id": 6})
        server.call("/api/v1/retrieve_future", {"request_id": f"{model}:6"})
        state = f"tinker://{model}/weights/end"
        loaded = server.service.create_training_client_from_state(state).result()
        assert forward(loaded, TOKENS).equal(forward(usual, TOKENS))


@pytest.mark.parametrize("options", [{}, {"all_weights": True}], ids=["adapter", "all weights"])
def test_every_acknowledged_checkpoint_loads_after_a_kill(models, tmp_path, options):
    rank, expected = 0 if options else 4, {}
    with training_server(models[0], tmp_path, exact=True, **options) as server:
        client = new_client(server, rank=rank)
        for step in range(3):
            teach(client, TOKENS, lr=1e-3)
            for save in (client.save_state, client.save_weights_for_sampler):
                expected[save(f"step-{step}").result().path] = forward(client, TOKENS)
            client.save_state("latest", overwrite=True).result()
        teach(client, TOKENS, lr=1e-3)
        after_one_more = forward(client, TOKENS)
        client.save_state("latest", overwrite=True)  # the kill may come at any point of this
        time.sleep(0.02)
        server.process.kill()
        server.process.wait()

    with training_server(models[0], tmp_path, exact=True, **options) as server:

        def from_state(path, *steps):
            service = tinker.ServiceClient()
            loaded = service.create_training_client_from_state_with_optimizer(path).result()
            for lr in steps:
                teach(loaded, TOKENS, lr=lr)
            logprobs = forward(loaded, TOKENS)
            service.close("success").result()
            return logprobs

        for path, logprobs in expected.items():
            if "sampler_weights" in path:
                sampler = server.service.create_sampling_client(model_path=path).result()
                assert scored(sampler, TOKENS).equal(logprobs)
            else:
                assert from_state(path).equal(logprobs)
        run = f"tinker://{client.model_id}/weights"
        assert from_state(f"{run}/step-2", 1e-3).equal(after_one_more)
        assert any(map(from_state(f"{run}/latest").equal, (logprobs, after_one_more)))

    with (
        training_server(models[1], tmp_path, **options) as server,
        pytest.raises(tinker.RequestFailedError, match="trained on other weights"),
    ):
        server.service.create_training_client_from_state(f"{run}/step-0").result()


def test_one_client_trains_all_weights(models, tmp_path):
    oracle = load_oracle(models[0])
    adam = torch.optim.AdamW(oracle.parameters(), 1e-3, (0.9, 0.95), 1e-3, weight_decay=0)
    with training_server(models[0], tmp_path, all_weights=True, exact=True) as server:
        client = new_client(server, rank=0)
        samplers = [server.service.create_sampling_client(base_model=server.model).result()]
        expected = [forward(client, TOKENS)]
        for _ in range(6):  # as many as are kept
            client.forward_backward([datum(TOKENS)], "cross_entropy")
            client.optim_step(tinker.AdamParams(learning_rate=1e-3, eps=1e-3))
            samplers.append(client.save_weights_and_get_sampling_client().result())
            expected.append(forward(client, TOKENS))
            (-sequence_logprobs(oracle, [TOKENS])[0].sum()).backward()
            adam.step()
            adam.zero_grad()
        (trained,) = sequence_logprobs(oracle, [TOKENS])
        torch.testing.assert_close(expected[-1], trained.detach().float(), rtol=1e-4, atol=0)
        prompt = tinker.ModelInput.from_ints(TOKENS)
        assert all(map(torch.equal, [scored(each, TOKENS) for each in samplers], expected))
        futures = [sampler.compute_logprobs(prompt) for sampler in samplers]
        assert [each.result()[1:] for each in futures] == [each.tolist() for each in expected]
        with pytest.raises(tinker.RequestFailedError, match="limit of 1 training clients"):
            new_client(server, rank=0)


def test_the_servers_rules_of_access_and_limits(models, tmp_path):
    with training_server(models[0], tmp_path, key="tml-secret", max_requests=3) as server:
        for headers in ({}, {"X-API-Key": "tml-other"}):
            assert server.call("/api/v1/create_session", {}, headers)[0] == 401
        assert server.call("/download/a/b/c", headers={})[0] == 403
        assert server.call("/update_weights_from_disk", {})[0] == 404
        assert server.call("/api/v1/forward_backward", b"\xff")[0] == 400
        client = new_client(server)
        urls = rest_client(server).get_external_weights_urls(
            client.save_weights_external("out").result().path
        )
        assert (
            json.load(urllib.request.urlopen(urls.result().urls["adapter_config.json"]))["r"] == 4
        )
        sampler = client.save_weights_and_get_sampling_client().result()
        prompt, settings = tinker.ModelInput.from_ints(TOKENS), tinker.SamplingParams(max_tokens=5)
        groups = [sampler.sample(prompt, 3, settings) for _ in range(5)]
        assert [len(group.result().sequences) for group in groups] == [3] * 5
        with pytest.raises(AssertionError, match="another server is using"):
            running(models[0], tinker=True, out=tmp_path).__enter__()
    with pytest.raises(AssertionError, match="begins with tml-"):
        running(models[0], "secret", tinker=True, out=tmp_path).__enter__()
    with pytest.raises(AssertionError, match="something other than a server's runs"):
        running(models[0], tinker=True, out=models[0]).__enter__()


def test_a_requests_model_chooses_its_adapter(models, tmp_path):
    expected, folders = {}, {}
    with training_server(models[0], tmp_path, exact=True) as server:
        for seed, name in enumerate(["first", "second"]):
            client = new_client(server, seed=seed)
            expected[server.model] = forward(client, TOKENS)
            teach(client, TOKENS)
            path = client.save_weights_for_sampler(name).result().path
            folders[name] = str(tmp_path / "runs" / path.removeprefix("tinker://"))
            expected[name] = forward(client, TOKENS)
    with running(models[0], adapters=json.dumps(folders), exact=True) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        assert {model.id for model in client.models.list()} == expected.keys()
        for name, logprobs in expected.items():
            asked = {"prompt": TOKENS, "max_tokens": 0, "echo": True, "logprobs": 0}
            (choice,) = client.completions.create(model=name, **asked).choices
            assert choice.logprobs.token_logprobs[1:] == logprobs.tolist()
        with pytest.raises(openai.NotFoundError, match="there is no model 'third'"):
            client.completions.create(model="third", prompt="a")


def test_a_saved_adapter_is_served_later_on_the_base_that_it_learnt(models, tmp_path):
    with training_server(models[0], tmp_path, quantization="fp8") as server:
        client = new_client(server)
        teach(client, TOKENS)
        expected = forward(client, TOKENS)
        path = client.save_weights_for_sampler("end").result().path
    with running(models[0], adapter=tmp_path / "runs" / path.removeprefix("tinker://")) as server:
        body = {"prompt": TOKENS, "max_tokens": 1, "echo": True, "logprobs": 0}
        served = server.call("/v1/completions", body)[1]["choices"][0]["logprobs"]["token_logprobs"]
    torch.testing.assert_close(torch.tensor(served[1 : len(TOKENS)]), expected, atol=1e-4, rtol=0)
