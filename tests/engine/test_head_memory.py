"""Scoring and training never hold the logits of all tokens at once."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engine_models import CONFIGS, LLAMA, random_sequences, write_folder
from inphase import _engine, _testing

# Prints how far the peak of resident memory rises, in bytes.
MEASURE = """
import re, sys
sys.path.insert(0, sys.argv[2])
from inphase import _testing
from inphase._engine import Model, Row

def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

model = Model(sys.argv[1], "cpu", "float32", random_seed=0)
sequences = [list(range(n, n + 129)) for n in range(32)]
before = status("VmRSS")
model.logprobs(sequences)
_testing.gradients(model, [Row(sequence) for sequence in sequences])
print(status("VmHWM") - before)
"""


@pytest.mark.slow
def test_resident_memory_stays_far_below_the_full_logits(device, tmp_path):
    if device != "cpu":
        pytest.skip("measures the host's memory")
    tokens, vocabulary = 32 * 128, 65536
    folder = write_folder(tmp_path / "model", LLAMA | {"vocab_size": vocabulary})
    packages = Path(_engine.__file__).parents[1]
    rise = int(subprocess.check_output([sys.executable, "-c", MEASURE, folder, packages]))
    assert 0 < rise < tokens * vocabulary * 4 / 2


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels_only")
def test_device_memory_stays_far_below_the_full_logits(device, tmp_path):
    tokens, vocabulary = 32 * 512, 248320
    folder = write_folder(tmp_path / "model", CONFIGS["wide-llama"] | {"vocab_size": vocabulary})
    model = _engine.Model(folder, device, "bfloat16", random_seed=0)
    sequences = random_sequences([513] * 32, vocabulary=vocabulary)
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.logprobs(sequences, microbatch_tokens=tokens)
    _testing.gradients(
        model, [_engine.Row(sequence) for sequence in sequences], microbatch_tokens=tokens
    )
    assert 0 < torch.cuda.max_memory_allocated() - before < tokens * vocabulary * 2 / 2
