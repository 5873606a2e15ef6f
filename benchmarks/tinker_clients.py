"""Times eight clients of the training server, one after another and then together, on a GPU.

Each samples 8 replies of 512 tokens with its own adapter, trains on them, and takes a step. The
weights are random. Each way gets a server of its own, since slots for adapters slow every step.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import tinker
from inphase.cli.bench import SHAPES

CLIENTS, REPLIES, PROMPT_TOKENS = 8, 8, 128


@contextmanager
def server(model: Path) -> Iterator[tinker.ServiceClient]:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--model={model}", "--random-weights", "--tinker", f"--out={out}", "--port=0"]
        command = [sys.executable, "-m", "inphase", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = process.stdout.readline().strip() if process.stdout else ""
                service = tinker.ServiceClient(base_url=url, api_key="tml-benchmark")
                yield service
                service.close("success").result()
            finally:
                process.terminate()


def one_step(client: tinker.TrainingClient, length: int) -> float:
    """Returns the seconds until it had its replies."""
    started, prompt = time.perf_counter(), random.choices(range(200), k=PROMPT_TOKENS)
    sampler = client.save_weights_and_get_sampling_client().result()
    settings = tinker.SamplingParams(max_tokens=length, stop=[])
    group = sampler.sample(tinker.ModelInput.from_ints(prompt), REPLIES, settings).result()
    sampled = time.perf_counter() - started
    unsampled = [0.0] * (len(prompt) - 1)
    data = [
        tinker.Datum(
            model_input=tinker.ModelInput.from_ints(prompt + reply.tokens[:-1]),
            loss_fn_inputs={
                "target_tokens": prompt[1:] + reply.tokens,
                "logprobs": unsampled + reply.logprobs,
                "advantages": unsampled + [index % 2 - 0.5] * length,
            },
        )
        for index, reply in enumerate(group.sequences)
    ]
    trained = client.forward_backward(data, "importance_sampling")
    client.optim_step(tinker.AdamParams(learning_rate=1e-5)).result()
    trained.result()
    return sampled


def time_all(model: Path, at_once: int, length: int) -> dict[str, float]:
    with server(model) as service, ThreadPoolExecutor(at_once) as threads:
        opening = [service.create_lora_training_client(str(model), rank=32) for _ in range(CLIENTS)]
        clients = [each.result() for each in opening]
        list(threads.map(one_step, clients, [32] * CLIENTS))
        started = time.perf_counter()
        sampling = list(threads.map(one_step, clients, [length] * CLIENTS))
        seconds = time.perf_counter() - started
    return {"seconds": round(seconds, 2), "longest_sampling": round(max(sampling), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="qwen3.5-4b", help="A shape of `inphase bench`, or a folder."
    )
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    os.environ["TINKER_TELEMETRY"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder if args.model in SHAPES else args.model)
        if args.model in SHAPES:
            (model / "config.json").write_text(json.dumps(SHAPES[args.model]))
        for at_once in (1, CLIENTS):
            print(
                json.dumps({"at_once": at_once, **time_all(model, at_once, args.length)}),
                flush=True,
            )


if __name__ == "__main__":
    main()
