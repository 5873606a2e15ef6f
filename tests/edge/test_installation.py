"""`inphase doctor`, an engine that meets another torch, and the choice of GPU code."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from edge_support import ROOT, run_python
from inphase import _engine
from inphase.cli import doctor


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
