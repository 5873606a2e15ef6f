import pytest
from edge_support import write_model_files, write_rows
from inphase import _engine
from serving_support import running, teach_tools


@pytest.fixture(scope="module", autouse=True)
def one_thread(one_thread):
    """Every test in this folder has it."""


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Two sets of random weights for one config."""
    root = tmp_path_factory.mktemp("served")
    write_model_files(root / "files")
    for seed in (0, 1):
        _engine.Model(str(root / "files"), "cpu", "float32", seed).export(str(root / str(seed)))
    return root / "0", root / "1"


@pytest.fixture(scope="session")
def tool_user(tmp_path_factory):
    return teach_tools(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="module")
def tool_server(tool_user):
    with running(tool_user) as server:
        yield server


@pytest.fixture
def job(models, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{n}?"} for n in range(20)])
    paths = {"model": models[0], "data": rows, "out": tmp_path / "run", "device": "cpu"}
    return paths | {"steps": 3, "batch_size": 3, "group_size": 4, "max_new_tokens": 6, "lr": 1e-2}
