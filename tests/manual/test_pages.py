"""The manual's commands and code run as they stand, on tiny models under the real ones' names."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from edge_support import CONFIG, ROOT, assistant, user, write_model_files, write_rows
from image_support import picture, write_vision_model
from inphase import _engine

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their commands need a GPU or a download, or are this suite itself.
NOT_RUN = {"first-run", "performance", "results", "development"}
# For the others, the runs that the reader is taken to have made.
EARLIER_RUNS = {"metrics": ["runs/first", "runs/lora"]}
HEADS = {"num_attention_heads": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def file_name(code):
    found = re.match(r"# (\S+\.\w+)\n", code)
    return found and found[1]


def commands(page):
    for language, code in blocks(page):
        if language == "python" and not file_name(code):
            yield [sys.executable, "-c", code]
        for line in code.replace("\\\n", "").splitlines() if language == "sh" else ():
            if line.startswith(("inphase ", "torchrun ")):
                brief = re.sub(r"(--steps|--num-rollout) \d+", r"\1 2", line)
                yield ["sh", "-c", f"exec {brief}"]


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    files = write_model_files(folder / "files")
    (files / "config.json").write_text(json.dumps(CONFIG | HEADS))
    for name in ("Qwen3.5-0.8B", "Qwen3.5-27B"):
        _engine.Model(str(files), "cpu", "float32", 0).export(str(folder / "Qwen" / name))
    for name in ("train.jsonl", "test.jsonl"):
        write_rows(folder / name, [{"prompt": f"{n} + 1?", "label": str(n + 1)} for n in range(2)])
    write_rows(folder / "chats.jsonl", [{"messages": [user("Hello"), assistant("Hi")]}])
    write_rows(folder / "pairs.jsonl", [{"prompt": "Hi", "chosen": "Hello", "rejected": "No"}])
    for _, code in (block for page in PAGES for block in blocks(page)):
        if name := file_name(code):
            (folder / name).write_text(code)
    return folder


def add_images(page, folder):
    model = folder / "Qwen/Qwen3.5-0.8B"
    shutil.rmtree(model)
    write_vision_model(model, "dense")
    (folder / "charts").mkdir()
    picture(2, 3).save(folder / "charts/1.png")
    (folder / "charts.jsonl").write_text(next(x for kind, x in blocks(page) if kind == "json"))


def run(command, folder):
    settings = {"cwd": folder, "env": ENVIRONMENT, "text": True}
    if not command[-1].startswith("exec inphase serve"):
        result = subprocess.run(command, capture_output=True, timeout=300, **settings)
        assert result.returncode == 0, f"{command[-1]}\n{result.stderr}"
        return
    on_a_free_port = [*command[:-1], f"{command[-1]} --port 0"]
    with subprocess.Popen(on_a_free_port, stdout=subprocess.PIPE, **settings) as server:
        try:
            with urllib.request.urlopen(f"{server.stdout.readline().strip()}/health") as answer:
                assert answer.status == 200
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem not in NOT_RUN and any(commands(page))],
    ids=lambda page: page.stem,
)
@pytest.mark.slow
def test_a_pages_commands_run_in_their_order(page, readers_files, tmp_path):
    folder = shutil.copytree(readers_files, tmp_path / "reader")
    if page.stem == "images":
        add_images(page, folder)
    for out in EARLIER_RUNS.get(page.stem, []):
        run(["inphase", "train", "recipe.yaml", "--out", out], folder)
    for command in commands(page):
        run(command, folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_quoted_source_is_in_the_tree():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.cpp"))
    quotes = [code for page in PAGES for language, code in blocks(page) if language == "cpp"]
    assert quotes and [code for code in quotes if code not in source] == []


def test_a_folder_includes_only_from_those_below_it():
    rows = re.findall(r"^\| (`src/.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    depth = {name: n for n, row in enumerate(rows) for name in re.findall(r"src/(\w+)", row)}
    for path in (path for path in (ROOT / "src").rglob("*.*") if path.name != ".clang-tidy"):
        own = path.relative_to(ROOT / "src").parts[0]
        for other in re.findall(r'#include "(\w+)/', path.read_text()):
            assert other == own or depth[other] > depth[own], f"{path} includes from {other}"
