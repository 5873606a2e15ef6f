"""SGLang's routes, on a real server."""

import json
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import inphase
import pytest
from edge_support import ROOT, byte_tokenizer, flags, run_python
from serving_support import running

PROMPT = list(range(20, 170))
ENDLESS = {"max_new_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared(models):
    with running(models[0], max_requests=4) as server:
        yield server


@pytest.fixture
def server(shared, models):
    yield shared
    shared.call("/pause_generation", {})
    shared.call("/update_weights_from_disk", {"model_path": str(models[0]), "weight_version": "0"})
    shared.call("/continue_generation", {})


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def logprobs(answer, side="output"):
    return [entry[0] for entry in answer["meta_info"][f"{side}_token_logprobs"]]


def test_ids_and_log_probabilities(server, models):
    model = inphase.load(models[0])
    settings = {"max_new_tokens": 9, "temperature": 0.7, "top_k": 30, "top_p": 0.9}
    answer = server.generate(PROMPT, sampling_seed=5, logprob_start_len=100, **settings)
    (expected,) = model.generate([PROMPT], seed=5, **settings)
    assert answer["output_ids"] == expected.tokens
    assert answer["text"] == byte_tokenizer().decode(expected.tokens)
    assert logprobs(answer) == pytest.approx(expected.logprobs, abs=1e-5)
    of_prompt = [None, *model.logprobs([PROMPT])[0][100:]]
    assert logprobs(answer, "input") == pytest.approx(of_prompt, abs=1e-5)
    assert [entry[1] for entry in answer["meta_info"]["input_token_logprobs"]] == PROMPT[100:]
    assert answer["meta_info"]["finish_reason"] == {"type": "length", "length": 9}


def test_it_can_teach(server, job, models, tmp_path):
    distil = job | {"model": models[1], "algorithm": "distill", "batch_size": 1}
    remote = inphase.train(**distil, teacher=f"{server.url}/generate")
    local = inphase.train(**distil | {"out": tmp_path / "local"}, teacher=models[0])
    assert remote[-1]["train/grad_norm"] == pytest.approx(local[-1]["train/grad_norm"], rel=1e-3)


def test_stops(server):
    whole = server.generate([9], max_new_tokens=200, sampling_seed=1, ignore_eos=True)
    again = {"max_new_tokens": 200, "sampling_seed": 1, "ignore_eos": True}
    token = whole["output_ids"][20]
    answer = server.generate([9], stop_token_ids=[token], **again)
    assert answer["output_ids"] == whole["output_ids"][: whole["output_ids"].index(token) + 1]
    assert answer["meta_info"]["finish_reason"] == {"type": "stop", "matched": token}
    stop = next(w for n in range(30, 150) if (w := whole["text"][n : n + 2]).isascii())
    before = whole["text"].partition(stop)[0]
    assert server.generate([9], stop=[stop, "never"], **again)["text"] == before
    assert server.generate([9], stop=stop, no_stop_trim=True, **again)["text"] == before + stop


def test_a_stream_ends_with_the_whole_answer(server):
    payload = {"text": "hi", "sampling_params": {"max_new_tokens": 300, "temperature": 0}}
    *events, done, _ = server.call("/generate", payload | {"stream": True})[1].split("\n\n")
    texts = [json.loads(event.removeprefix("data: "))["text"] for event in events]
    assert (len(texts) > 1, done) == (True, "data: [DONE]")
    assert all(server.call("/generate", payload)[1]["text"].startswith(text) for text in texts[-2:])


def test_the_prefix_cache_is_emptied_by_a_flush_and_by_new_weights(server, models):
    def cached():
        return server.generate(PROMPT, max_new_tokens=1)["meta_info"]["cached_tokens"]

    assert [cached(), cached()] == [0, 128]
    assert server.call("/flush_cache")[0] == 200
    assert [cached(), cached()] == [0, 128]
    update = {"model_path": str(models[1]), "weight_version": "next"}
    assert server.call("/update_weights_from_disk", update)[1]["success"]
    answer = server.generate(PROMPT, max_new_tokens=4, temperature=0)
    assert (answer["meta_info"]["cached_tokens"], answer["meta_info"]["weight_version"]) == (
        0,
        "next",
    )
    (expected,) = inphase.load(models[1]).generate([PROMPT], 4, 0)
    assert logprobs(answer) == pytest.approx(expected.logprobs, abs=1e-5)


def test_an_abort_answers_with_what_there_is(server):
    with ThreadPoolExecutor() as pool:
        one, other = (pool.submit(server.generate, [9], rid=name, **ENDLESS) for name in "ab")
        until(lambda: server.open_requests() == 2)
        assert server.call("/flush_cache")[0] == 400
        assert server.call("/abort_request", {"rid": "a"}) == (200, "")
        assert one.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert server.open_requests() == 1
        server.call("/abort_request", {"abort_all": True})
        assert 0 < len(other.result()["output_ids"]) == len(logprobs(other.result())) < 4000


def test_an_update_waits_for_the_replies_under_way(server, models):
    with ThreadPoolExecutor() as pool:
        old = pool.submit(server.generate, [9], max_new_tokens=1000, ignore_eos=True)
        until(lambda: server.call("/v1/loads")[1]["loads"][0]["num_running_reqs"])
        server.call(
            "/update_weights_from_disk", {"model_path": str(models[1]), "weight_version": 1}
        )
        assert old.result()["meta_info"]["weight_versions"] == [
            {"version": "0", "start": 0, "end": 1000}
        ]


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_lets_new_weights_carry_a_reply_on(server, models, mode):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(server.generate, [9], max_new_tokens=1500, ignore_eos=True)
        until(lambda: server.call("/v1/loads")[1]["loads"][0]["num_running_reqs"])
        server.call("/pause_generation", {"mode": mode})
        update = {"model_path": str(models[1]), "weight_version": "1"}
        assert server.call("/update_weights_from_disk", update)[1]["num_paused_requests"] == 1
        assert not future.done()
        server.call("/continue_generation", {})
    answer = future.result()
    first, second = answer["meta_info"]["weight_versions"]
    count = first["end"]
    assert first == {"version": "0", "start": 0, "end": count}
    assert second == {"version": "1", "start": count, "end": 1500}
    old, new = (inphase.load(each).logprobs([[9, *answer["output_ids"]]])[0] for each in models)
    assert logprobs(answer)[:count] == pytest.approx(old[:count], abs=1e-4)
    assert (logprobs(answer)[count:] == pytest.approx(new[count:], abs=1e-4)) == (mode == "retract")


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_that_hangs_up_frees_its_place(server, streams):
    server.call("/pause_generation", {})
    body = json.dumps({"input_ids": [9], "sampling_params": ENDLESS, "stream": streams})
    head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    lines = [socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) for _ in range(4)]
    for line in lines:
        line.sendall((head + body).encode())
    until(lambda: server.open_requests() == 4)
    assert server.call("/generate", {"input_ids": [9], "stream": streams})[0] == 429
    for line in lines:
        line.close()
    until(lambda: server.open_requests() == 0)


@pytest.mark.parametrize(
    ("payload", "status", "message"),
    [
        (b"{", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[" * 10**5, 400, "nested too deeply"),
        (b"[]", 400, "must be a JSON object"),
        (b'{"text": "\\ud800"}', 400, "half of a character"),
        (b'{"text": "a", "sampling_params": {"temperature": NaN}}', 400, "temperature must be"),
        ({}, 400, "the prompt is empty"),
        ({"input_ids": [[1]]}, 400, "must be a list of token ids"),
        ({"input_ids": [10**30]}, 400, "outside the model's vocabulary"),
        ({"input_ids": [1] * 4096}, 400, "maximum context length is 4,096"),
        ({"text": "a" * 10**6}, 400, "maximum context length"),
        ({"text": "a", "sampling_params": {"max_new_tokens": -1}}, 400, "max_new_tokens must be"),
        ({"text": "a", "sampling_params": {"top_p": 0}}, 400, "top_p must be above 0"),
        ({"text": "a", "sampling_params": {"ebnf": "a"}}, 400, "ebnf is not supp"),
        ({"text": "a", "sampling_params": {"stop": [1]}}, 400, "stop must be"),
        ({"text": "a", "return_routed_experts": True}, 400, "return_routed_experts True is not"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests(shared, payload, status, message):
    actual, answer = shared.call("/generate", payload)
    assert (actual, message in answer["error"]["message"]) == (status, True), answer
    assert shared.call("/health_generate") == (200, "")


def test_a_huge_body_is_refused_before_it_is_sent(shared):
    assert shared.call("/generate", b"", {"Content-Length": str(2**40)})[0] == 413


def test_a_bad_update_leaves_the_weights(server, models, tmp_path):
    before = server.generate(PROMPT, temperature=0, max_new_tokens=3)
    cut, odd = (shutil.copytree(models[1], tmp_path / name) for name in ("cut", "odd"))
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    (odd / "config.json").write_text((odd / "config.json").read_text().replace("10000.0", "5.0"))
    for folder, message in [
        (cut, "model.safetensors"),
        (odd, "rope_parameters"),
        ("a/b", "folder"),
    ]:
        status, answer = server.call("/update_weights_from_disk", {"model_path": str(folder)})
        assert (status, answer["success"], message in answer["message"]) == (400, False, True)
    after = server.generate(PROMPT, temperature=0, max_new_tokens=3)
    assert logprobs(after) == pytest.approx(logprobs(before), abs=1e-5)


@pytest.mark.parametrize("headers", [{"Origin": "http://a.example"}, {"Host": "a.example"}])
def test_without_a_key_a_web_page_cannot_call(shared, headers):
    assert shared.call("/pause_generation", {}, headers)[0] == 403


@pytest.mark.slow
def test_a_key_guards_every_route_but_health(models):
    with running(models[0], key="sesame") as server:
        for path in (
            "/generate",
            "/v1/chat/completions",
            "/update_weights_from_disk",
            "/flush_cache",
        ):
            for headers in ({}, {"Authorization": "Bearer sesam"}):
                assert server.call(path, {}, headers)[0] == 401
        assert [server.call(path, None, {})[0] for path in ("/health", "/model_info")] == [200, 401]
        assert server.generate([9], max_new_tokens=1)["output_ids"]
        server.process.terminate()
        assert server.process.wait(20) == 0


@pytest.mark.slow
def test_another_address_needs_a_key(models):
    words = flags(model=models[0], host="192.0.2.1")
    result = run_python("-m", "inphase", "serve", *words, env={"INPHASE_API_KEY": ""})
    assert (result.returncode, "needs an API key" in result.stderr) == (2, True)


@pytest.mark.slow
def test_a_crowd_with_rude_clients(models):
    words = flags(model=models[0], device="cpu", seconds=5, cache_gib=0.02, max_length=512)
    result = run_python(ROOT / "benchmarks/serve_load.py", *words, timeout=240)
    assert result.returncode == 0, result.stderr
    counts = json.loads(result.stdout)
    assert counts["left over"] == 0
    assert min(counts[kind] for kind in ("converse", "abort", "hang_up", "misbehave")) > 10
    assert "Traceback" not in result.stderr


def test_speculation_reports_its_counts_and_changes_no_reply(server, models):
    settings = {"max_new_tokens": 60, "temperature": 0, "ignore_eos": True}
    with running(models[0], speculate="ngram", draft_batch=4) as guessing:
        answer = guessing.generate(PROMPT, **settings)
    assert answer["output_ids"] == server.generate(PROMPT, **settings)["output_ids"]
    info = answer["meta_info"]
    accepted, drafted = info["spec_accept_token_num"], info["spec_draft_token_num"]
    assert 0 < accepted <= drafted
    assert info["spec_accept_rate"] == accepted / drafted
    assert info["spec_accept_length"] == 60 / (60 - accepted)
