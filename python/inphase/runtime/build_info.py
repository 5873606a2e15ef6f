"""What the engine was built for. It must be known before the engine is loaded."""

import json
from pathlib import Path

_FILE = Path(__file__).parents[1] / "_build.json"  # CMake writes it


def built_for() -> dict[str, str]:
    """`torch`, and for a build with kernels `cuda` and `gpu_code`. Empty if nothing is built."""
    return dict(json.loads(_FILE.read_text())) if _FILE.exists() else {}


def torch_mismatch(version: str, cuda: str | None) -> str | None:
    """Why the engine cannot use this torch, whose C++ interface changes with each release."""
    built = built_for()
    wanted, wanted_cuda = built.get("torch"), built.get("cuda")
    has_cuda = not wanted_cuda or (cuda or "").partition(".")[0] == wanted_cuda
    if wanted is None or (version.partition("+")[0] == wanted and has_cuda):
        return None
    kind = f" for CUDA {wanted_cuda}" if wanted_cuda else ""
    return (
        f"this inphase was built against torch {wanted}{kind}, but {version} is installed; "
        "install that torch, or build inphase from its source against this one"
    )
