import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from edge_support import flags, write_model_files, write_rows
from inphase import _engine
from inphase.cli import main


@pytest.fixture(scope="module", autouse=True)
def one_thread(one_thread):
    """Every test in this folder has it."""


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    def make(seed=0, **files):
        folder = tmp_path_factory.mktemp("model")
        write_model_files(folder / "files", **files)
        _engine.Model(str(folder / "files"), "cpu", "float32", seed).export(str(folder / "model"))
        return folder / "model"

    return make


@pytest.fixture(scope="session")
def model_dir(make_model):
    return make_model()


@pytest.fixture
def sums(tmp_path):
    rows = [{"prompt": f"{a}+{b}=", "label": a + b} for a in range(5) for b in range(2)]
    return write_rows(tmp_path / "sums.jsonl", rows)


@pytest.fixture
def job(model_dir, sums, tmp_path):
    """The keywords of a short run; a test adds the algorithm or the reward."""
    paths = {"model": model_dir, "data": sums, "out": tmp_path / "run"}
    return {**paths, "device": "cpu", "steps": 2, "batch_size": 4, "max_new_tokens": 4, "lr": 1e-3}


@pytest.fixture
def sft(job):
    return job | {"algorithm": "sft"}


@pytest.fixture
def public_sets(published):
    return published / "sets"


@pytest.fixture
def cli(capsys):
    def run(*words, **options):
        status = main([*map(str, words), *flags(**options)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def launch(cli, model_dir, tmp_path, monkeypatch):
    """Trains on a command line in slime's flags."""
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"{n}+1=", "answer": str(n + 1)} for n in range(6)]
    paths = {"model": model_dir, "data": write_rows(tmp_path / "rows.jsonl", rows), "out": "run"}

    def run(script):
        status, run.shown, errors = cli("train", *shlex.split(script.format(**paths)), device="cpu")
        return status, errors

    return run


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A run that has failed hangs up on the requests that are still open."""


@pytest.fixture
def serve():
    """Starts a local server for a function from a request's JSON to a status and a body."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, body = answer(request)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            def log_message(self, *arguments):
                pass

        servers.append(Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
