"""`inphase doctor`, an engine that meets another torch, and what demos and releases build."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from edge_support import ROOT, run_python
from inphase import _engine
from inphase.cli import doctor

RELEASE = ROOT / ".github/workflows/release.yml"


def test_the_doctor_names_the_versions_and_the_kernels(cli):
    status, shown, _ = cli("doctor")
    lines = dict(re.split(r"  +", line, maxsplit=1) for line in shown.splitlines())
    assert (
        status == 0 and f"against torch {torch.__version__.partition('+')[0]}," in lines["inphase"]
    )
    assert ("with kernels for CUDA" in lines["inphase"]) == _engine.HAS_CUDA_KERNELS
    assert lines["CPU"].endswith("kernels")
    has_gpu = _engine.HAS_CUDA_KERNELS and torch.cuda.is_available()
    assert lines["--device"].startswith("cuda" if has_gpu else "cpu, since")


@pytest.mark.parametrize(
    ("code", "capability", "verdict"),
    [
        ("80-real 80-virtual 90a-real", 89, "the portable kernels$"),
        ("80-real 80-virtual 90a-real", 120, "which the driver compiles"),
        ("90a-real", 80, "no kernels for it"),
        ("90a-real", 100, "no kernels for it"),
        ("80-real", 75, "too old"),
    ],
)
def test_the_doctor_knows_which_code_a_card_runs(code, capability, verdict, monkeypatch):
    monkeypatch.setattr(_engine, "HAS_CUDA_KERNELS", True)
    monkeypatch.setattr(_engine, "uses_hopper_kernels", lambda: False)
    monkeypatch.setattr(doctor, "built_for", lambda: {"gpu_code": code})
    assert re.search(verdict, doctor._gpu_kernels(capability))


@pytest.mark.parametrize(("version", "cuda"), [("9.0.0+cu130", "13.0"), ("2.11.0+cpu", None)])
def test_another_torch_is_named_in_one_line(tmp_path, version, cuda):
    package = tmp_path / "inphase"
    (package / "runtime").mkdir(parents=True)
    for name in ("__init__.py", "__main__.py", "runtime/startup.py", "runtime/build_info.py"):
        (package / name).write_bytes((ROOT / "python/inphase" / name).read_bytes())
    (package / "_build.json").write_text(json.dumps({"torch": "2.11.0", "cuda": "13"}))
    (tmp_path / "torch.py").write_text(
        f"__version__ = {version!r}\nclass version:\n    cuda = {cuda!r}\n"
    )
    wanted = f"built against torch 2.11.0 for CUDA 13, but {version} is installed"
    command = run_python("-m", "inphase", "doctor", cwd=tmp_path)
    assert (command.returncode, command.stderr.count("\n")) == (1, 1) and wanted in command.stderr
    last_line = run_python("-c", "import inphase", cwd=tmp_path).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and wanted in last_line


@pytest.mark.parametrize(
    ("cards", "code"),
    [("9.0\n9.0", "90a-real"), ("8.9\n12.0\n7.5", "89-real;120-real"), ("7.5", ""), (None, "")],
)
def test_native_code_is_for_the_cards_that_are_there(tmp_path, cards, code):
    fake = tmp_path / "nvidia-smi"
    fake.write_text(f"#!/bin/sh\necho '{cards}'\n" if cards else "#!/bin/sh\necho 10.0\nexit 9\n")
    fake.chmod(0o755)
    script = tmp_path / "ask.cmake"
    script.write_text(
        f'include("{ROOT}/cmake/native_gpu_code.cmake")\nnative_gpu_code(x)\nmessage("${{x}}")'
    )
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["cmake", "-P", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.strip()) == (0, code)


def planned_by_make(target, folder):
    """The commands that a fresh clone would run."""
    for name in ("Makefile", "pyproject.toml", "requirements.lock"):
        shutil.copy(ROOT / name, folder)
    command = ["make", "--dry-run", target, "JOBS=1", "CMAKE_ARGS="]
    return subprocess.check_output(command, cwd=folder, text=True)


def test_the_demo_installs_and_builds_only_what_it_needs(tmp_path):
    plan = planned_by_make("demo", tmp_path)
    assert re.findall(r"--group (\w+)", plan) == ["build"]
    assert re.findall(r"-DINPHASE_GPU_CODE=(\S+)", plan) == ["native"]
    assert re.findall(r"--target (\w+)", plan) == ["_engine"]


def test_a_release_build_fails_without_nvcc(tmp_path):
    settings = re.search("CMAKE_ARGS='(.*)'", planned_by_make("wheel", tmp_path))[1].split()
    settings += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_CUDA_COMPILER=NOTFOUND"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja", *settings],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "Cannot build for CUDA: nvcc was not found" in result.stderr


def test_the_release_tries_a_wheel_for_each_python():
    jobs = yaml.safe_load(RELEASE.read_text())["jobs"]
    built, tried = (jobs[name]["strategy"]["matrix"]["python"] for name in ("wheel", "try"))
    supported = re.findall(r"python(3\.\d+)", (ROOT / "Makefile").read_text())
    assert [each["version"] for each in tried] == supported
    assert [each["tag"] for each in tried] == built == [x.replace(".", "") for x in supported]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not on PATH")
def test_actionlint_accepts_the_release():
    result = subprocess.run(["actionlint", RELEASE], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
