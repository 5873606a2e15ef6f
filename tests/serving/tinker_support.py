"""The Tinker SDK, pointed at a server of ours."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import tinker
import torch
from serving_support import running

KEY = "tml-test"


@contextmanager
def training_server(model, out, key=None, **options):
    with running(model, key, tinker=True, out=out, **options) as server:
        settings = {"TINKER_BASE_URL": server.url, "TINKER_API_KEY": key or KEY}
        with patch.dict(os.environ, settings | {"TINKER_TELEMETRY": "0"}):
            server.service = tinker.ServiceClient()
            server.model, server.out = str(model), out
            try:
                yield server
            finally:
                if server.process.poll() is None:
                    server.service.close("success").result()


def new_client(server, **options):
    settings = {"rank": 4, "seed": 0} | options
    return server.service.create_lora_training_client(server.model, **settings).result()


def rest_client(server):
    """One without arguments would go to the first server that this process used."""
    return tinker.RestClient(base_url=server.url, api_key=os.environ["TINKER_API_KEY"])


def datum(tokens, **inputs):
    inputs = {"target_tokens": torch.tensor(tokens[1:])} | inputs
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def logprobs_of(output):
    return [each["logprobs"].to_torch() for each in output.loss_fn_outputs]


def forward(client, tokens):
    return logprobs_of(client.forward([datum(tokens)], "cross_entropy").result())[0]


def teach(client, tokens, steps=1, lr=0.01):
    for _ in range(steps):
        client.forward_backward(
            [datum(tokens, weights=torch.ones(len(tokens) - 1))], "cross_entropy"
        )
        done = client.optim_step(tinker.AdamParams(learning_rate=lr))
    return done.result()


def scored(sampler, tokens):
    logprobs = sampler.compute_logprobs(tinker.ModelInput.from_ints(tokens)).result()
    assert logprobs[0] is None
    return torch.tensor(logprobs[1:])
