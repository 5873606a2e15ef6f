"""`inphase doctor`: versions, devices, and the kernels that will run on them."""

import os
import platform
from collections.abc import Iterator
from importlib import metadata

import torch

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import DoctorOptions
from inphase.runtime.build_info import built_for
from inphase.runtime.messages import count, first_line, show

_PACKAGES = ("torch", "tokenizers", "huggingface-hub", "llguidance")
_EXTRAS = ("reasoning-gym", "verifiers", "openenv", "tinker", "wandb")
_CPU_KERNELS = {"AVX512": "AVX-512", "AVX2": "AVX2"}
_AMPERE, _HOPPER = 80, 90


def run(options: DoctorOptions) -> None:
    lines = [*_versions(), *_devices()]
    width = max(len(name) for name, _ in lines)
    show("\n".join(f"{name:{width}}  {text}" for name, text in lines))


def _versions() -> Iterator[tuple[str, str]]:
    built = built_for()
    kernels = "without CUDA kernels"
    if _engine.HAS_CUDA_KERNELS:
        kernels = f"with kernels for CUDA {built.get('cuda')}: {built.get('gpu_code')}"
    yield "inphase", f"{_version('inphase')}, built against torch {built.get('torch')}, {kernels}"
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield from ((name, _version(name)) for name in _PACKAGES)
    yield "extras", ", ".join(f"{name} {_version(name)}" for name in _EXTRAS)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _devices() -> Iterator[tuple[str, str]]:
    kernels = _CPU_KERNELS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    cores, threads = count(len(os.sched_getaffinity(0)), "core"), torch.get_num_threads()
    yield "CPU", f"{cores}, {count(threads, 'thread')}; {kernels} kernels"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        facts = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
        with torch.cuda.device(index):
            yield f"GPU {index}", f"{facts}; {_gpu_kernels(10 * card.major + card.minor)}"
    try:
        _engine.check_device("cuda")
    except InputError as error:
        yield "--device", f"cpu, since {str(error).partition(';')[0]}"
    else:
        yield "--device", "cuda"


def _gpu_kernels(capability: int) -> str:
    if not _engine.HAS_CUDA_KERNELS:
        return "unused"
    if capability < _AMPERE:
        return "too old, as the kernels need sm_80"
    try:
        if _engine.uses_hopper_kernels():
            return "Hopper's kernels"
    except RuntimeError as error:
        return f"the kernels do not load ({first_line(error)})"
    codes = built_for().get("gpu_code", "").split()
    # A card runs the machine code of its own generation, and compiles any earlier one's PTX.
    numbers = [(int(code.partition("-")[0].rstrip("af")), code) for code in codes]
    usable = [(number, code) for number, code in numbers if number <= capability]
    if any(n // 10 == capability // 10 and "virtual" not in code for n, code in usable):
        return "the portable kernels" + ", not Hopper's" * (capability == _HOPPER)
    if any("real" not in code for _, code in usable):
        return "the portable kernels, which the driver compiles on their first use"
    return "this build has no kernels for it"
