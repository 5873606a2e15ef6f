"""An engine with SGLang's habits, which is a relay in front of one of ours."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import inphase
import pytest
from edge_support import parity
from inphase import InputError, _engine
from inphase.rollout.engines import member
from serving_support import running


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path, json.loads(body) if body else None)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


class Sglang(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, engine):
        super().__init__(("127.0.0.1", 0), Relay)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.engine = engine
        self.server_info = {"quantization": None}
        self.seconds_to_load = 0
        self.rejects_weights = False
        self.ignores_temperature = False  # in its log-probabilities
        self.logprob_error = 0
        self.is_loading = False
        self.pushes = 0

    def answer(self, path, payload):
        if path.startswith("/health"):
            return 503 if self.is_loading else 200, None
        if path == "/server_info":
            return 200, self.server_info
        if path == "/update_weights_from_disk":
            self.pushes += 1
            if self.rejects_weights:
                return 400, {"success": False, "message": "Failed to update weights"}
            self.is_loading = True
            threading.Event().wait(self.seconds_to_load)
            self.is_loading = False
        if path == "/generate" and self.ignores_temperature:
            payload["sampling_params"]["temperature"] = 0  # greedy tokens are scored at 1
        status, answer = self.engine.call(path, payload and json.dumps(payload).encode())
        if path == "/model_info":
            del answer["engine"]
        if path == "/generate":
            for entry in answer["meta_info"]["output_token_logprobs"]:
                entry[0] -= self.logprob_error
        return status, answer

    def handle_error(self, request, client_address):
        """A run that has stopped hangs up."""


@pytest.fixture(scope="module")
def engine(models):
    with running(models[1]) as server:
        yield server


@pytest.fixture
def sglang(engine):
    with Sglang(engine) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield relay
        relay.shutdown()


@pytest.fixture
def train(job, sglang):
    usual = {"steps": 2, "reward": parity, "engine_urls": [sglang.url], "engine_timeout": 20}
    return lambda **options: inphase.train(**job | usual | options)


@pytest.mark.slow
def test_a_slow_reload_is_waited_for(train, sglang, monkeypatch):
    monkeypatch.setattr(member, "_SECONDS_BETWEEN_PROBES", 0.02)
    sglang.seconds_to_load = 0.5
    assert [step["rollout/engine_failures"] for step in train()] == [0, 0]


def test_its_replies_are_corrected_and_of_the_trainers_distribution(train):
    for step in train(temperature=0.7):
        assert step["train/tis"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("truncation", [{"top_k": 20}, {"top_p": 0.9}], ids=str)
def test_log_probabilities_from_before_truncation_are_refused(train, sglang, truncation):
    with pytest.raises(InputError, match="from before top-k and top-p"):
        train(**truncation)
    assert sglang.pushes == 0
    assert len(train(**truncation, correction="none")) == 2  # then nothing reads them


def test_log_probabilities_from_before_the_temperature_are_refused(train, sglang):
    sglang.ignores_temperature = True
    with pytest.raises(InputError, match="from before the temperature"):
        train(temperature=0.7)


@pytest.mark.parametrize("by_flag", [False, True])
def test_an_fp8_engine_is_refused_before_any_push(train, sglang, tmp_path, by_flag):
    config = {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sglang.server_info = {"quantization": "fp8"} if by_flag else {"model_path": str(tmp_path)}
    with pytest.raises(InputError, match=r"holds quantized weights \('fp8'\)"):
        train()
    assert sglang.pushes == 0


def test_an_engine_that_rejects_the_first_push_ends_the_run_untrained(train, sglang, job):
    sglang.rejects_weights = True
    with pytest.raises(InputError, match=r"Failed to update weights.*unquantized"):
        train()
    assert (sglang.pushes, _engine.latest_checkpoint(str(job["out"]))) == (1, None)


def test_an_engine_that_has_misread_the_weights_stops_the_run(train, sglang):
    sglang.logprob_error = 2
    with pytest.raises(InputError, match=r"differ from the trainer's by 2\.0"):
        train()
