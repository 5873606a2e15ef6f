"""Real configs, a real tensor list and real weights."""

import csv
import json
import shutil

import pytest
import torch
import transformers
from engine_models import read_tensors, write_folder
from engine_oracle import assert_same_bits, joined, load_oracle, sequence_logprobs
from huggingface_hub import snapshot_download
from inphase._engine import Model, Row, SamplingOptions, inspect_model
from tokenizers import Tokenizer

TEXTS = [
    "The capital of France is Paris, and the capital of Japan is Tokyo.",
    "def fibonacci(n):\n    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)\n" * 3,
    "<|im_start|>user\nWhat is 17 + 25?<|im_end|>\n<|im_start|>assistant\n17 + 25 = 42<|im_end|>",
]


def test_each_config_is_counted_like_transformers(published, tmp_path):
    counted = 0
    for path in sorted((published / "configs").glob("*.json")):
        fields = json.loads(path.read_text())
        folder = write_folder(tmp_path / path.stem, fields)
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("meta"):
            oracle = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
        count = inspect_model(folder, random_weights=True).parameter_count
        assert count == oracle.num_parameters(), path.name
        counted += 1
    assert counted > 0


@pytest.fixture(scope="module")
def full_size_release(published, tmp_path_factory):
    """Exactly the tensors of Qwen3.5-0.8B, filled with random values."""
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(1_000_003, generator=generator)  # repeating it is quicker than drawing more
    tensors = {}
    with (published / "tensors/Qwen3.5-0.8B.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            shape = torch.Size(map(int, row["shape"].split(",")))
            values = pool.roll(997 * len(tensors))[: shape.numel()]
            values = values.to({"BF16": torch.bfloat16, "F32": torch.float32}[row["dtype"]])
            repeats = -(-shape.numel() // len(values))
            tensors[row["name"]] = values.repeat(repeats)[: shape.numel()].view(shape)
    config = json.loads((published / "configs/Qwen3.5-0.8B.json").read_text())
    root = tmp_path_factory.mktemp("full-size")
    write_folder(root / "release", config, tensors, shards=1)
    del tensors
    yield root / "release"
    shutil.rmtree(root)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_published_tensors_are_exported_bit_for_bit(device, full_size_release, dtype):
    export = full_size_release.with_name(dtype)
    model = Model(str(full_size_release), device, dtype)
    if dtype == "bfloat16":
        model.load_vision_tower()  # it refuses unless it has a place for each of the tower's
    model.export(str(export))
    assert_same_bits(read_tensors(export), read_tensors(full_size_release))
    assert sorted(p.name for p in export.iterdir()) == sorted(
        p.name for p in full_size_release.iterdir()
    )
    shutil.rmtree(export)


@pytest.fixture(scope="module")
def smollm():
    try:
        return snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*.json", "model.safetensors"],
            local_files_only=True,
        )
    except OSError:
        pytest.skip("SmolLM2-135M-Instruct is not in the Hugging Face cache")


@pytest.mark.slow
def test_a_pretrained_model_scores_and_continues_text_like_transformers(device, smollm):
    tokenizer = Tokenizer.from_file(f"{smollm}/tokenizer.json")
    sequences = [tokenizer.encode(text).ids for text in TEXTS]
    oracle, model = load_oracle(smollm), Model(smollm, device, "float32")
    with torch.no_grad():
        expected = torch.cat(sequence_logprobs(oracle, sequences))
    # Some of these log-probs are nearly zero, where only an absolute error means anything.
    torch.testing.assert_close(joined(model.logprobs(sequences)), expected, rtol=1e-4, atol=1e-4)

    (reply,) = model.generate([Row(sequences[0])], SamplingOptions(max_new_tokens=6, temperature=0))
    ids = oracle.generate(torch.tensor(sequences[:1]), max_new_tokens=6, do_sample=False)
    assert sequences[0] + reply.tokens == ids[0].tolist()
