"""Layouts by name, and the comparison of two runs."""

import math
import re
from collections import defaultdict

import pytest
import torch
from edge_support import read_metrics
from safetensors.torch import load_file

TOLERANCE = 1e-4
SWITCHES = {"sp": "sp", "fsdp": "fsdp", "overlap": "overlap_grad_reduce"}


def parse_layout(name):
    """The number of ranks and the options of a name such as "dp2+tp2+sp"."""
    sizes = {axis: int(size) for axis, size in re.findall(r"(sampler_tp|[dtcpe]p)(\d+)", name)}
    switches = {SWITCHES[word]: True for word in name.split("+") if word in SWITCHES}
    assert len(sizes) + len(switches) == len(name.split("+"))
    ranks = math.prod(size for axis, size in sizes.items() if axis not in ("ep", "sampler_tp"))
    return ranks, {k: n for k, n in sizes.items() if k != "dp"} | switches


def read_whole(out, step, stem):
    """Puts a checkpoint's pieces together as docs/checkpoints.md says, without the engine."""
    pieces = defaultdict(list)
    for file in (out / "checkpoints" / f"step-{step:06}").glob(f"{stem}*.safetensors"):
        for key, piece in load_file(file).items():
            name, _, corner = key.partition("@")
            row, column = map(int, (corner or "0,0").split(","))
            pieces[name].append((row, column, piece))
    tensors = {}
    for name, parts in pieces.items():
        strips = defaultdict(list)
        for _, column, piece in sorted(parts, key=lambda part: (part[1], part[0])):
            strips[column].append(piece)
        columns = [torch.cat(strip) for strip in strips.values()]
        tensors[name] = columns[0] if len(columns) == 1 else torch.cat(columns, 1)
    assert tensors
    return tensors


def errors_of(actual, expected):
    assert {k: x.shape for k, x in actual.items()} == {k: x.shape for k, x in expected.items()}
    return {
        name: ((actual[name].double() - x).norm() / x.double().norm().clamp_min(1e-30)).item()
        for name, x in expected.items()
    }


def assert_same_training(out, expected_out, steps):
    """Where a run has no momentum, AdamW's first moment is each step's clipped gradient."""
    for step in steps:
        for stem in ("optimizer", "weights"):
            errors = errors_of(read_whole(out, step, stem), read_whole(expected_out, step, stem))
            assert {k: e for k, e in errors.items() if not e <= TOLERANCE} == {}, f"step {step}"
    for actual, expected in zip(read_metrics(out), read_metrics(expected_out), strict=True):
        actual, expected = (
            {name: value for name, value in entry.items() if not name.startswith("perf/")}
            for entry in (actual, expected)
        )
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=2e-6)
