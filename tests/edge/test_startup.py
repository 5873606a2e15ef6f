"""Ctrl-C while the command is still importing."""

import signal

import pytest
from edge_support import run_python

# Stands in for torch, and is interrupted at a point where libraries swallow exceptions.
TORCH = """
import signal
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    raise ImportError("the library was interrupted")
"""
SCRIPT = "import sys\nfrom inphase.cli import main\nsys.exit(main())\n"


@pytest.fixture
def start(tmp_path):
    (tmp_path / "torch.py").write_text(TORCH)
    for name in ("inphase", "mine.py"):
        (tmp_path / name).write_text(SCRIPT)

    def heed_ctrl_c():  # a shell starts background jobs with it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    return lambda *words: run_python(*words, cwd=tmp_path, preexec_fn=heed_ctrl_c)


@pytest.mark.parametrize("command", [["-m", "inphase"], ["-u", "-minphase"], ["./inphase"]])
def test_the_command_ends_quietly(command, start):
    result = start(*command, "train", "--help")
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


@pytest.mark.parametrize("command", [["mine.py"], ["-m", "inphase.cli.reference"]])
def test_another_program_keeps_its_own_handling(command, start):
    assert "the library was interrupted" in start(*command).stderr
