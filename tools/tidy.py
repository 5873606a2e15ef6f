"""Runs clang-tidy on every C++ and CUDA source of the build, and remembers the ones that passed.

A pass is kept outside the clone, under a hash of all that could change it. Torch's headers are
parsed once, into a precompiled header. A folder that is compiled as one file is checked as one, and
CUDA sources are parsed as the host compiler sees them.
"""

import argparse
import hashlib
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PRECOMPILED = ROOT / "src/core/precompiled.h"
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inphase/tidy"
PROJECT_INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)
FINDING = re.compile(r"^(?=\S+:\d+:\d+: (?:error|warning): )", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    path: Path
    flags: list[str]

    @property
    def is_cuda(self) -> bool:
        return self.path.suffix == ".cu"

    @property
    def sees_torch(self) -> bool:
        return not self.is_cuda and any(flag.endswith("torch/include") for flag in self.flags)


def clang_flags(command: list[str], is_cuda: bool) -> list[str]:
    """The flags of a GCC or nvcc command that bear on parsing, as clang takes them."""
    flags = ["-Wall", "-Wextra", "-Wno-missing-field-initializers"]
    words = iter(command[1:])
    for word in words:
        if word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith(("-D", "-I", "-std=", "-mavx", "-mfma")):
            flags.append(word)
    if is_cuda:
        toolkit = Path(command[0]).resolve().parents[1]
        flags += ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-nocudalib"]
        flags += ["-isystem", str(toolkit / "include/cccl"), "-Wno-unknown-cuda-version"]
        flags += ["-D_CG_CLUSTER_INTRINSICS_AVAILABLE"]  # else only nvcc sees `cluster_group`
    return flags


def read_sources(build: Path) -> list[Source]:
    """Of a source that is built for several instruction sets, the last and widest."""
    sources = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        if not path.name.startswith("cmake_pch"):
            command = shlex.split(entry["command"])
            sources[path] = Source(path, clang_flags(command, path.suffix == ".cu"))
    return list(sources.values())


def with_project_headers(source: Path) -> list[Path]:
    files = [source]
    for file in files:
        for name in PROJECT_INCLUDE.findall(file.read_text()):
            candidates = (file.parent / name, ROOT / "src" / name)
            header = next((path.resolve() for path in candidates if path.exists()), None)
            if header and header not in files:
                files.append(header)
    return files


def describe_setup(clang_tidy: Path) -> str:
    """What every result depends on."""
    version = subprocess.check_output([clang_tidy, "--version"], text=True)
    parts = [line for line in version.splitlines() if "version" in line]
    parts += [importlib.metadata.version(name) for name in ("torch", "nlohmann-json")]
    parts += [path.read_text() for path in (Path(__file__), ROOT / ".clang-tidy", PRECOMPILED)]
    return "\0".join(parts)


def pass_marker(source: Source, setup: str) -> Path:
    parts = [setup, str(source.path), *source.flags]
    parts += [path.read_text() for path in with_project_headers(source.path)]
    parts += [path.read_text() for path in source.path.parent.glob(".clang-tidy")]
    key = "\0".join(parts).replace(str(ROOT), "")
    return PASSES / hashlib.sha256(key.encode()).hexdigest()


def precompile(clang_tidy: Path, sources: list[Source], folder: Path) -> list[str]:
    """Returns the flags that use the precompiled header; none without clang-tidy's own clang."""
    clang = clang_tidy.with_name("clang++")
    flags = [source.flags for source in sources if source.sees_torch]
    if not flags or not clang.exists():
        return []
    # A source may define more macros than the header was built with, but not fewer.
    common = min(flags, key=len)
    common = [f for f in common if not f.startswith("-D") or all(f in other for other in flags)]
    output = folder / "precompiled.pch"
    options = ["-w", "-fpch-instantiate-templates", "-xc++-header"]
    subprocess.run([clang, *common, *options, PRECOMPILED, "-o", output], check=True)
    return ["-include-pch", str(output)]


def check(clang_tidy: Path, source: Source, use_header: list[str], marker: Path) -> list[str]:
    """Returns the findings, and leaves the marker if there are none."""
    flags = source.flags + use_header if source.sees_torch else source.flags
    command = [str(clang_tidy), "--quiet", str(source.path), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        marker.touch()
        return []
    findings = [finding for finding in FINDING.split(result.stdout) if finding]
    return findings or [f"{source.path}: clang-tidy failed\n{result.stderr}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="check only these sources")
    parser.add_argument("--clang-tidy", default="clang-tidy-22")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if not (program := shutil.which(arguments.clang_tidy)):
        parser.error(f"{arguments.clang_tidy} is not installed (Debian: clang-tidy-22)")
    clang_tidy = Path(program).resolve()

    setup = describe_setup(clang_tidy)
    sources = read_sources(ROOT / "build")
    if wanted := {path.resolve() for path in arguments.files}:
        sources = [
            Source(path, source.flags)
            for source in sources
            for path in wanted.intersection(with_project_headers(source.path))
            if path.suffix in (".cpp", ".cu")
        ]
        if unknown := wanted - {source.path for source in sources}:
            parser.error(f"{min(unknown)} is not a source of the build")
    markers = {source.path: pass_marker(source, setup) for source in sources}
    stale = [source for source in sources if not markers[source.path].exists()]
    print(f"clang-tidy: checking {len(stale)} of {len(sources)} sources", flush=True)

    PASSES.mkdir(parents=True, exist_ok=True)
    reported: set[str] = set()  # a header's findings come once from each source that includes it
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        use_header = precompile(clang_tidy, stale, Path(folder))
        for findings in pool.map(
            lambda s: check(clang_tidy, s, use_header, markers[s.path]), stale
        ):
            for finding in findings:
                if finding not in reported:
                    reported.add(finding)
                    print(finding, end="", flush=True)
    print(f"clang-tidy: {len(reported)} findings")
    return 1 if reported else 0


if __name__ == "__main__":
    sys.exit(main())
