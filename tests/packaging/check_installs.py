"""Each way to install runs the main job in a new environment, away from the checkout.

These download torch and compile the engine, so only `make test-packaging` collects them.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest
from first_run import follow_the_page

ROOT = Path(__file__).parents[2]
LEADS_TO_CHECKOUT_OR_TOOLKIT = ("PYTHONPATH", "CMAKE_ARGS", "CUDA", "LD_LIBRARY_PATH")


class Installation:
    """A virtual environment on a machine that seems to have no CUDA toolkit."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(LEADS_TO_CHECKOUT_OR_TOOLKIT)
        }
        self.environment["PATH"] = f"{folder / 'venv/bin'}:{self.link_programs()}"
        self.environment["PIP_NO_CACHE_DIR"] = "1"  # a cached wheel hides that one must be compiled

    def link_programs(self):
        """nvcc may share its folder with the C++ compiler, so PATH is rebuilt without it."""
        links = self.folder / "programs"
        links.mkdir()
        for folder in map(Path, os.get_exec_path()):
            if folder.is_dir() and not folder.is_relative_to(ROOT):
                for program in folder.iterdir():
                    if program.name != "nvcc" and not (links / program.name).is_symlink():
                        (links / program.name).symlink_to(program)
        return links

    def remove_compilers(self):
        (self.folder / "compilers").mkdir()
        for program in (self.folder / "programs").iterdir():
            if re.search(r"(^|-)(gcc|g\+\+|cc|c\+\+|clang|cmake|ninja)", program.name):
                program.rename(self.folder / "compilers" / program.name)

    def run(self, *command, status=0, with_compilers=False):
        environment = dict(self.environment)
        if with_compilers:
            environment["PATH"] += f":{self.folder / 'compilers'}"
        result = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def check_main_job(self):
        engine = self.run("python", "-c", "from inphase import _engine; print(_engine.__file__)")
        assert Path(engine.stdout.strip()).is_relative_to(self.folder)

        self.run("inphase", "demo", "--out", "demo")
        model, data = "--model=demo/grpo/model", "--data=demo/held_out.jsonl"
        shared = [model, data, "--device=cpu", "--max-new-tokens=8"]
        scores = json.loads(self.run("inphase", "eval", *shared, "--reward=exact").stdout)
        assert scores["reward"] > 0.8

        self.run("inphase", "train", *shared, "--reward=math", "--steps=2", "--out=more")
        assert (self.folder / "more/model/model.safetensors").exists()


@pytest.fixture
def installation(tmp_path):
    yield Installation(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # several gigabytes, which pytest would keep


@pytest.fixture
def wheel():
    (path,) = (ROOT / "dist").glob("inphase-*.whl")
    return path


def test_the_wheel_has_code_for_each_generation_of_card(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as files:
        (engine,) = (files.extract(x, tmp_path) for x in files.namelist() if x.endswith(".so"))

    triton = importlib.metadata.distribution("triton")  # which torch brings
    cuobjdump = triton.locate_file("triton/backends/nvidia/bin/cuobjdump")

    def listed(kind):
        names = subprocess.check_output([cuobjdump, f"--list-{kind}", engine], text=True)
        return set(re.findall(r"\.sm_(\w+)\.", names))

    assert (listed("elf"), listed("ptx")) == ({"80", "90", "100", "120"}, {"80"})


def test_the_wheel(installation, wheel):
    assert "manylinux" in wheel.name
    shutil.copy(wheel, installation.folder)
    installation.remove_compilers()
    follow_the_page(installation)
    installation.check_main_job()


def test_the_last_commit_built_without_nvcc(installation):
    installation.run("pip", "install", f"git+{ROOT.as_uri()}")
    installation.check_main_job()

    job = ["--model=demo/grpo/model", "--data=demo/practice.jsonl", "--reward=exact"]
    refusal = installation.run("inphase", "train", *job, "--out=gpu", "--device=cuda", status=2)
    assert refusal.stderr.count("\n") == 1
    assert "no CUDA kernels, because no nvcc" in refusal.stderr
    assert not (installation.folder / "gpu").exists()


def test_the_newest_torch_refuses_the_wheel_and_takes_a_source_build(installation, wheel):
    installation.run("pip", "install", "torch", "numpy")
    version = "from importlib.metadata import version; print(version('torch'))"
    newest = installation.run("python", "-c", version).stdout.strip()
    installation.run("pip", "install", "--no-deps", wheel)
    refusal = installation.run("inphase", "doctor", status=1).stderr
    assert refusal.count("\n") == 1 and f"but {newest}" in refusal
    installation.run("pip", "uninstall", "--yes", "inphase")

    section = (ROOT / "docs/development.md").read_text().partition("## Another torch")[2]
    commands = re.sub(r"torch==[\d.]+", f"torch=={newest}", section.split("```")[1])
    installation.run("git", "clone", ROOT, "source")
    installation.run("sh", "-ec", f"cd source{commands.removeprefix('sh')}")
    installation.run("pip", "check")
    assert f"built against torch {newest}," in installation.run("inphase", "doctor").stdout
    installation.check_main_job()
    installation.run("inphase", "verify", "--model=demo/grpo/model", "--tp=2")
