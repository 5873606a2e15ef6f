"""Runs examples/train_step.cpp, whose program is the argument, on a tiny model."""

import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from inphase import _engine


def check(program: str, scratch: Path) -> None:
    model = _engine.Model(str(Path(__file__).with_name("tiny_model")), "cpu", "float32", 0)
    model.export(str(scratch / "model"))
    printed = subprocess.check_output([program, scratch / "model"], text=True)
    print(printed)
    first, second, third = map(float, re.findall(r"loss (\S+)", printed))
    assert math.isclose(first, model.loss([_engine.Row(list(range(1, 9)))]), rel_tol=1e-5)
    assert first > second > third
    assert re.search(r"sampled \[(\d+, ){4}\d+\]", printed)

    refused = subprocess.run([program, scratch / "absent"], capture_output=True, text=True)
    assert refused.returncode == 1
    assert "does not exist" in refused.stderr

    needed = re.findall(r"(\S+) =>", subprocess.check_output(["ldd", program], text=True))
    assert "libtorch_cpu.so" in needed
    assert not [library for library in needed if "python" in library]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(sys.argv[1], Path(folder))
