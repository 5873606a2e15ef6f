"""An export has the names, shapes, dtypes and files of its source, and transformers loads it."""

import json

import pytest
import torch
from engine_models import (
    INDEX,
    LLAMA,
    LONG_PREFIX,
    MULTIMODAL,
    QWEN3_5,
    random_sequences,
    random_tensors,
    read_tensors,
    with_prefix,
    without,
    write_folder,
)
from engine_oracle import assert_same_bits, assert_same_logprobs, load_oracle
from engine_runs import Job
from inphase._engine import InputError, Model, Row
from safetensors import safe_open

SEQUENCES = random_sequences([30, 9])
UNTRAINED = {
    "model.visual.patch_embed.proj.weight": torch.arange(24.0).view(2, 3, 2, 2, 1).bfloat16(),
    "model.visual.odd_length": torch.arange(3, dtype=torch.uint8),
    "model.visual.empty": torch.zeros(0, 4),
    "mtp.scalar": torch.tensor(7),
    "mtp.layers.0.input_layernorm.weight": torch.full((32,), 1 / 3, dtype=torch.float16),
}


def is_published_as_float32(name):
    return name.endswith(("A_log", "linear_attn.norm.weight"))


@pytest.fixture
def release(tmp_path):
    """A folder like Qwen3.5's: sharded, mostly bfloat16, and with parts that are never trained."""
    tensors = {
        name: value + 1e-4 if is_published_as_float32(name) else value.bfloat16()
        for name, value in with_prefix(random_tensors(QWEN3_5), LONG_PREFIX).items()
    }
    config = MULTIMODAL | {"text_config": QWEN3_5 | {"dtype": "bfloat16"}}
    write_folder(tmp_path / "release", config, tensors | UNTRAINED, shards=2)
    return tmp_path / "release"


def layout_of(folder):
    layout = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as opened:
            assert opened.metadata() == {"format": "pt"}
            layout |= dict.fromkeys(opened.keys(), file.name)
    return layout


def assert_transformers_agrees(folder, device):
    assert_same_logprobs(Model(str(folder), device, "float32"), load_oracle(folder), SEQUENCES)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_untrained_export_keeps_every_bit_and_shard(device, tmp_path, release, dtype):
    export = tmp_path / "new" / "export"
    Model(str(release), device, dtype).export(str(export))
    tensors = read_tensors(export)
    assert_same_bits(tensors, read_tensors(release))
    index = json.loads((export / INDEX).read_text())
    assert index["weight_map"] == layout_of(export) == layout_of(release)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert (export / "config.json").read_bytes() == (release / "config.json").read_bytes()


def rounded(master, dtype):
    """bfloat16 has 8 significant bits, and ties go away from zero."""
    if dtype != torch.bfloat16:
        return master.to(dtype)
    step = 2.0 ** (torch.frexp(master).exponent.double() - 8)
    return (master.sign() * (master.abs() / step + 0.5).floor() * step).to(dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_trained_export_holds_the_values_that_the_run_used(device, tmp_path, release, dtype):
    rows = [Row(s) for s in SEQUENCES]
    job = Job(str(release), device, rows, tmp_path / "out", dtype=dtype, lr=1e-3).finish()
    before, masters = read_tensors(release), job.saved()
    assert masters.keys() == before.keys() - UNTRAINED.keys()
    assert not any(torch.equal(masters[name], before[name].float()) for name in masters)
    expected = {name: rounded(master, before[name].dtype) for name, master in masters.items()}
    expected = masters if dtype == "float32" else expected
    assert_same_bits(read_tensors(job.out / "model"), expected | UNTRAINED)
    assert_transformers_agrees(job.out / "model", device)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_dtype_applies_to_the_trained_tensors_and_the_config(device, tmp_path, release, dtype):
    Model(str(release), device, "float32").export(str(tmp_path / "export"), dtype)
    trained = without(read_tensors(release), *UNTRAINED)
    expected = {name: value.to(getattr(torch, dtype)) for name, value in trained.items()}
    assert_same_bits(read_tensors(tmp_path / "export"), expected | UNTRAINED)
    assert load_oracle(tmp_path / "export", "auto").dtype == getattr(torch, dtype)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"torch_dtype": "bfloat16"},
        without(LLAMA, "torch_dtype") | {"dtype": "bfloat16", "tie_word_embeddings": False},
        MULTIMODAL | {"text_config": QWEN3_5 | {"dtype": "bfloat16"}},
    ],
    ids=["torch_dtype", "dtype", "nested"],
)
def test_random_weights_are_exported_in_the_config_s_dtype(device, tmp_path, config):
    folder = write_folder(tmp_path / "config-only", config)
    for export, seed in [("first", 1), ("again", 1), ("other", 2)]:
        Model(folder, device, "float32", random_seed=seed).export(str(tmp_path / export))
    first, again, other = (read_tensors(tmp_path / name) for name in ["first", "again", "other"])
    assert {tensor.dtype for tensor in first.values()} == {torch.bfloat16}
    assert_same_bits(first, again)
    assert not any(torch.equal(first[name], other[name]) for name in first if first[name].ndim > 1)
    assert_transformers_agrees(tmp_path / "first", device)


def test_the_tokenizer_comes_along_but_no_stale_weights(device, tmp_path, release):
    wanted = {"tokenizer_config.json", "chat_template.jinja", "merges.txt", "LICENSE"}
    for name in wanted | {"pytorch_model.bin", "pytorch_model.bin.index.json", "model.gguf"}:
        (tmp_path / name).write_text(name)
        (release / name).symlink_to(tmp_path / name)  # as in the hub's cache
    export = tmp_path / "export"
    Model(str(release), device, "float32").export(str(export))
    files = {path.name for path in export.iterdir() if path.suffix != ".safetensors"}
    assert files == wanted | {"config.json", INDEX}
    assert all((export / name).read_text() == name for name in wanted)
    assert not any(path.is_symlink() for path in export.iterdir())


def test_only_a_new_or_empty_folder_is_written(zoo, tmp_path):
    model = zoo.load("llama")
    (tmp_path / "empty").mkdir()
    model.export(f"{tmp_path}/empty/")
    assert {path.name for path in (tmp_path / "empty").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    (tmp_path / "file").write_text("mine")
    for taken in [tmp_path, tmp_path / "file", zoo.folder("llama")]:
        with pytest.raises(InputError, match="already exists"):
            model.export(str(taken))
    with pytest.raises(InputError, match="file"):
        model.export(str(tmp_path / "file" / "below"))
    assert (tmp_path / "file").read_text() == "mine"


def test_a_failed_export_leaves_nothing(device, tmp_path, release):
    model = Model(str(release), device, "float32")
    with pytest.raises(InputError, match="int8"):
        model.export(str(tmp_path / "export"), "int8")
    for shard in release.glob("*.safetensors"):
        shard.unlink()
    with pytest.raises(InputError, match="safetensors"):
        model.export(str(tmp_path / "export"))
    assert list(tmp_path.iterdir()) == [release]


def test_ties_round_alike_in_training_inference_and_export(device, tmp_path):
    """Every float32 value here lies halfway between two of bfloat16."""
    config = LLAMA
    ties = {
        name: (x.bfloat16().float().view(torch.int32) + 0x8000 * (x.dim() == 2)).view(torch.float32)
        for name, x in random_tensors(config).items()
    }
    folder, sequences = write_folder(tmp_path / "ties", config, ties), random_sequences([30])
    trainer = Job(folder, device, [Row(sequences[0])], dtype="bfloat16").engine.model
    trainer.export(str(tmp_path / "export"), "bfloat16")
    for source in (folder, str(tmp_path / "export")):
        assert Model(source, device, "bfloat16").logprobs(sequences) == trainer.logprobs(sequences)
