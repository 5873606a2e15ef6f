"""In exact mode, the server and engines owe the trainer's very bits, in bfloat16 too."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import inphase
import pytest
from edge_support import CONFIG, parity, write_model_files
from engine_models import WIDE_QWEN3_5, random_sequences, random_tensors, write_folder
from inphase.rollout.engines import process
from serving_support import running

pytestmark = pytest.mark.usefixtures("kernels_only")

ON_KERNELS = {"dtype": "bfloat16", "exact": True, "cache_gib": 0.5}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    root = tmp_path_factory.mktemp("wide")
    config = WIDE_QWEN3_5 | {name: CONFIG[name] for name in ("vocab_size", "eos_token_id")}
    write_folder(
        root / "model", config, {key: x.bfloat16() for key, x in random_tensors(config).items()}
    )
    for file in write_model_files(root / "files").glob("tokenizer*"):
        file.rename(root / "model" / file.name)
    return root / "model"


@pytest.mark.slow
def test_concurrent_requests_get_the_trainers_log_probabilities(wide_model, device):
    prompts = [
        stem[:length] for stem in random_sequences([200] * 4) for length in (1, 65, 130, 200)
    ]
    temperatures = [1.0, 0.5] * 24

    with (
        running(wide_model, device=device, **ON_KERNELS) as server,
        ThreadPoolExecutor(12) as clients,
    ):

        def ask(prompt, temperature):
            return server.generate(prompt, max_new_tokens=70, temperature=temperature)

        answers = list(clients.map(ask, prompts * 3, temperatures))

    model = inphase.load(wide_model, device=device, dtype="bfloat16", exact=True)
    assert any(answer["meta_info"]["cached_tokens"] for answer in answers)
    for prompt, temperature, answer in zip(prompts * 3, temperatures, answers, strict=True):
        served = [entry[0] for entry in answer["meta_info"]["output_token_logprobs"]]
        (scored,) = model.logprobs([prompt + answer["output_ids"]], temperature)
        assert served == scored[len(prompt) - 1 :]


@pytest.mark.parametrize("options", [{}, {"weight_push": "disk"}], ids=str)
@pytest.mark.slow
def test_a_run_outlives_one_of_two_engines(job, wide_model, device, options, monkeypatch):
    ids, start = [], process.EngineProcess.start

    async def noting(self):
        url = await start(self)
        ids.append(self._process.pid)
        return url

    graded = []

    async def reward(sample):
        graded.append(sample)
        if len(graded) == 20:
            os.kill(ids[0], signal.SIGKILL)
        return parity(sample)

    monkeypatch.setattr(process.EngineProcess, "start", noting)
    job |= ON_KERNELS | options | {"model": wide_model, "steps": 5, "max_new_tokens": 30}
    if device == "cuda":
        job |= {"device": device, "engine_gpus": [0, 0]}
    steps = inphase.train(**job, reward=reward, engines=2)
    assert len(graded) == 5 * 3 * 4
    assert [step["train/train_rollout_logprob_abs_diff"] for step in steps] == [0] * 5
    assert min(step["train/grad_norm"] for step in steps) > 0
