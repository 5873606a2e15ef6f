"""Training on separate engines, which are real processes, and some of which die."""

import itertools
import json
import os
import random
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import inphase
import pytest
from edge_support import NEVER, parity, read_metrics, read_replies, wait_until, write_model_files
from inphase import InputError, _engine
from inphase.rollout.engines import client, member, process
from inphase.runtime.http_client import post_json
from parallel_ranks import parity_reward, train
from serving_support import running

GAP = "train/train_rollout_logprob_abs_diff"


@pytest.fixture(scope="module")
def attached(models):
    """It starts with other weights than any run's."""
    with running(models[1], key="sesame") as server:
        yield server


@pytest.fixture
def engine(attached, monkeypatch):
    monkeypatch.setenv("INPHASE_API_KEY", "sesame")
    return attached


@pytest.fixture
def started(monkeypatch):
    """The process behind each URL."""
    ids, start = {}, process.EngineProcess.start

    async def noting(self):
        url = await start(self)
        ids[url] = self._process.pid
        return url

    monkeypatch.setattr(process.EngineProcess, "start", noting)
    return ids


def trained(out, steps):
    return [read_replies(out, step) for step in range(1, steps + 1)]


@pytest.mark.slow
def test_killed_and_frozen_engines_change_nothing(job, started, monkeypatch, tmp_path):
    options = job | {"reward": parity, "exact": True, "steps": 12, "max_new_tokens": 30}
    inphase.train(**options | {"out": tmp_path / "calm"}, engines=1)

    rng, pushes, requests = random.Random(0), itertools.count(), itertools.count()
    signals = [signal.SIGKILL, signal.SIGSTOP]
    in_pushes = dict(zip(rng.sample(range(2, 9), 2), signals, strict=True))
    in_requests = dict(zip(rng.sample(range(100), 2), signals, strict=True))
    broadcast, generate = client.Client._broadcast, client.Client.generate
    probe, struck = client.Client.probe, set()

    def strike(url, blow):
        struck.add(url)
        os.kill(started[url], blow)

    class Tensors(dict):
        """The engine is struck once half of them have gone out."""

        def values(self):
            for index, tensor in enumerate(super().values()):
                if index == len(self) // 2 and threading.current_thread().name != "inphase-hooks":
                    strike(*self.blow)
                yield tensor

    async def faulty_push(self, weights, label):
        if blow := in_pushes.pop(next(pushes), None):
            tensors = Tensors(weights.tensors)
            tensors.blow = self._url, blow
            weights = type("Struck", (), {"tensors": tensors})
        await broadcast(self, weights, label)

    async def faulty_request(self, prompt, parameters):
        if blow := in_requests.pop(next(requests), None):
            strike(self._url, blow)
        return await generate(self, prompt, parameters)

    async def lenient_probe(self, seconds):
        """Only an engine that was struck can be late."""
        assert seconds == NEVER
        try:
            await probe(self, 1)
        except TimeoutError:
            if self._url in struck:
                raise

    def wait_for_a_restart(args, groups):
        """Or the run would be over before a replacement had started."""
        wait_until(lambda: len(started) >= 3 + len(struck))

    monkeypatch.setattr(client.Client, "_broadcast", faulty_push)
    monkeypatch.setattr(client.Client, "generate", faulty_request)
    monkeypatch.setattr(client.Client, "probe", lenient_probe)
    monkeypatch.setattr(member, "_MOST_FRUITLESS_LIVES", 5)  # all four blows may fall on one
    started.clear()
    steps = inphase.train(
        **options, engines=3, engine_probe_timeout=NEVER, sample_hook=wait_for_a_restart
    )
    assert (in_pushes, in_requests) == ({}, {})
    assert sum(step["rollout/engine_failures"] for step in steps) >= 3
    assert len(started) > 3
    assert trained(job["out"], 12) == trained(tmp_path / "calm", 12)
    for steps_done, groups in enumerate(trained(job["out"], 12)):
        versions = [[pair[0] for pair in r["versions"]] for g in groups for r in g["replies"]]
        assert versions == [[steps_done]] * (3 if steps_done != 6 else 2) * 4
    assert [step[GAP] for step in steps] == [0] * 12
    assert [id for id in started.values() if os.path.exists(f"/proc/{id}")] == []


@pytest.mark.parametrize("options", [{}, {"weight_push": "disk"}, {"lora_rank": 2}], ids=str)
@pytest.mark.mostly_slow(quick=1)
def test_an_attached_engine_samples_with_the_trainers_weights(job, engine, options):
    for steps in (2, 4):
        run = job | options | {"steps": steps, "temperature": 0.8, "top_k": 40}
        metrics = inphase.train(**run, reward=parity, engine_urls=[engine.url])
    assert max(step[GAP] for step in metrics) < 1e-4
    assert (metrics[-1]["rollout/engines_up"], metrics[-1]["perf/update_weights_time"] > 0) == (
        1,
        True,
    )
    assert engine.call("/model_info")[1]["weight_version"].startswith("3-")
    assert not (job["out"] / "engines" / "weights").exists()


@pytest.mark.parametrize(("ranks", "layout"), [(2, {"fsdp": True}), (4, {"pp": 2})])
@pytest.mark.slow
def test_a_trainer_of_several_ranks(job, engine, ranks, layout):
    steps = train(ranks, job | layout | {"reward": parity_reward, "engine_urls": [engine.url]})
    assert max(step[GAP] for step in steps) < 1e-4


@pytest.mark.slow
def test_experts_reach_an_engine_from_all_their_ranks(job, tmp_path):
    write_model_files(tmp_path / "files")
    config = tmp_path / "files/config.json"
    experts = {"model_type": "qwen3_5_moe_text", "num_experts": 20, "num_experts_per_tok": 4}
    experts |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    config.write_text(json.dumps(json.loads(config.read_text()) | experts))
    for seed in (0, 1):
        model = _engine.Model(str(tmp_path / "files"), "cpu", "float32", seed)
        model.export(str(tmp_path / str(seed)))
    with running(tmp_path / "1") as engine:
        options = {"model": tmp_path / "0", "reward": parity_reward, "engine_urls": [engine.url]}
        steps = train(4, job | options | {"ep": 4})
    assert max(step[GAP] for step in steps) < 1e-4


def test_engines_sample_the_next_step_while_this_one_trains(job, engine):
    ended, overlaps = set(), []

    async def agent(sample, url):
        await post_json(f"{url}/chat/completions", {"messages": [{"role": "user", "content": "a"}]})
        ended.add(sample.group_index)
        return sample.index % 2

    def while_training(args, groups):
        later = groups[-1][0].group_index + 3
        wait_until(lambda: later in ended or later >= 12)
        overlaps.append(later in ended)

    options = {"agent": agent, "sample_hook": while_training, "sample_ahead": 1, "steps": 4}
    steps = inphase.train(**job | options, engine_urls=[engine.url])
    assert overlaps == [True, True, True, False]
    assert [step["rollout/staleness/max"] for step in steps] == [0, 1, 1, 1]


def test_groups_that_were_out_at_a_stop_are_sampled_on_resuming(job, engine):
    def stop(args, groups):
        if groups[0][0].group_index == 3:
            signal.raise_signal(signal.SIGINT)

    options = job | {"reward": parity, "sample_ahead": 2, "steps": 5, "engine_urls": [engine.url]}
    with pytest.raises(KeyboardInterrupt):
        inphase.train(**options, sample_hook=stop)
    inphase.train(**options)
    assert [group["group"] for groups in trained(job["out"], 5) for group in groups] == [*range(15)]


def test_a_filter_with_over_sampling(job, engine):
    options = {"dynamic_filter": "nonzero-std", "over_sampling": 8, "engine_urls": [engine.url]}
    steps = inphase.train(**job | options, reward=parity)
    assert [step["rollout/zero_std/ratio"] for step in steps] == [0, 0, 0]
    assert steps[0]["rollout/discarded_groups"] > 0


@pytest.mark.slow
def test_with_no_engine_left_the_run_saves_and_says_why(job, models, monkeypatch):
    note = member.Member._note

    def note_and_shorten_the_wait(self, *fault):
        note(self, *fault)
        if self._fruitless_lives > 1:  # it was lost, and then could not be reached again
            object.__setattr__(self._options, "engine_timeout", 0.1)

    monkeypatch.setattr(member.Member, "_note", note_and_shorten_the_wait)
    with running(models[0]) as server:
        options = {"reward": parity, "engine_urls": [server.url], "engine_timeout": NEVER}
        with pytest.raises(InputError, match=r"no engine is left \(the engine at http.*failed"):
            inphase.train(**job | options, sample_hook=lambda args, groups: server.process.kill())
    assert _engine.latest_checkpoint(str(job["out"])).step == len(read_metrics(job["out"])) == 1


@pytest.mark.slow
def test_an_engine_that_cannot_start_says_why(job):
    with pytest.raises(InputError, match=r"no engine is left.*raise --cache-gib"):
        inphase.train(**job, reward=parity, engines=1, cache_gib=1e-5)


def test_a_wrong_key_is_named(job, attached, monkeypatch):
    monkeypatch.setenv("INPHASE_API_KEY", "other")
    with pytest.raises(InputError, match=r"no engine is left.*the API key is missing or wrong"):
        inphase.train(**job, reward=parity, engine_urls=[attached.url])


@pytest.mark.parametrize(
    "spelling",
    [
        ("spec_draft_token_num", "spec_accept_token_num"),
        ("spec_proposed_drafts", "spec_accepted_drafts"),
        ("spec_num_proposed_drafts", "spec_num_correct_drafts"),
    ],
)
def test_an_engine_that_speaks_as_sglang_does(job, engine, spelling):
    """A relay that hides whose engine it is, reports drafts, and aborts some requests."""
    paths, numbers = set(), itertools.count()

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.add(self.path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = engine.call(self.path, body or None)
            if self.path == "/model_info":
                del answer["engine"]
            if self.path == "/generate":
                answer["meta_info"] |= dict(zip(spelling, (8, 2), strict=True))
                if next(numbers) % 5 == 0:
                    answer["meta_info"]["finish_reason"] = {"type": "abort"}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    server_type = type("Roomy", (ThreadingHTTPServer,), {"request_queue_size": 64})
    with server_type(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{relay.server_port}"
        steps = inphase.train(**job, reward=parity, engine_urls=[url])
        relay.shutdown()
    assert paths - {"/health", "/health_generate"} == {
        "/model_info",
        "/server_info",
        "/update_weights_from_disk",
        "/generate",
    }
    assert max(step[GAP] for step in steps) < 1e-4
    assert steps[0]["rollout/spec_accept_rate"] == 0.25
    assert steps[0]["rollout/spec_accept_length"] == pytest.approx(1.5, abs=0.2)
