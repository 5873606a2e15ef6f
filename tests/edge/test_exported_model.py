"""A run's model/ is the model that it evaluated, as transformers loads it by default."""

import json
import shutil

import huggingface_hub
import inphase
import pytest
import torch
import transformers
from edge_support import CHATML, END_OF_TEXT, END_OF_TURN, VOCAB_SIZE, write_rows
from engine_models import SPARSE, random_tensors
from engine_runs import drop_checksums
from huggingface_hub.utils import filter_repo_objects
from inphase import InputError, _engine
from safetensors.torch import load_file, save_file

TEXT = torch.randint(288, (8, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def copy(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "copy")


@pytest.fixture(scope="module")
def in_bfloat16(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    _engine.Model(str(model_dir), "cpu", "float32").export(str(folder), "bfloat16")
    return folder


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def load(folder, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@torch.no_grad()
def logprobs(model):
    return model.float()(TEXT).logits[:, :-1].log_softmax(2).gather(2, TEXT[:, 1:, None])


def dtypes(folder):
    return {name: x.dtype for name, x in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(
    ("options", "stays_narrow"),
    [
        ({"lr": None}, False),
        ({"lr": 4e-5}, False),
        ({"lr": 1e-4}, True),
        ({"lr": 1e-2}, True),
        ({"lr": None, "lora_rank": 4}, False),
        ({"lr": None, "lora_rank": 4, "dtype": "bfloat16"}, False),
    ],
    ids=str,
)
def test_rounding_costs_under_a_tenth_of_training(sft, in_bfloat16, cli, options, stays_narrow):
    out = sft["out"]
    inphase.train(**sft | {"model": in_bfloat16, "steps": 20} | options)
    for name, flags in {"unrounded": {"dtype": "float32"}, "again": {}}.items():
        assert cli("export", out, out=out / name, **flags)[0] == 0
    before, trained = logprobs(load(in_bfloat16)), logprobs(load(out / "unrounded"))
    error = (logprobs(load(out / "model")) - trained).abs().mean()
    assert error < (trained - before).abs().mean() / 10

    found = dtypes(out / "model")
    assert found == dtypes(out / "again")
    assert ({*found.values()} == {torch.bfloat16}) == stays_narrow
    if "lora_rank" in options:
        assert {dtype for name, dtype in found.items() if "proj" not in name} == {torch.bfloat16}


@pytest.mark.parametrize("options", [{"lr": 5e-3, "lora_rank": 4}, {"lr": 1.5e-3}], ids=str)
def test_so_it_does_where_rounding_would_send_tokens_to_other_experts(sft, copy, cli, options):
    deep = {"num_hidden_layers": 12, "num_experts": 32, "num_experts_per_tok": 4}
    config = SPARSE["qwen3-next"] | deep | {"vocab_size": VOCAB_SIZE, "dtype": "bfloat16"}
    (copy / "config.json").write_text(json.dumps(config))
    tensors = {name: x.bfloat16() for name, x in random_tensors(config).items()}
    save_file(tensors, copy / "model.safetensors", metadata={"format": "pt"})
    out = sft["out"]
    inphase.train(**sft | {"model": copy, "steps": 20} | options)
    for dtype in ("float32", "bfloat16"):
        assert cli("export", out, out=out / dtype, dtype=dtype)[0] == 0

    trained = logprobs(load(out / "float32"))

    def distance(folder):
        return (logprobs(load(folder, torch.float32)) - trained).abs().mean()

    assert distance(out / "model") < distance(copy) / 10 < distance(out / "bfloat16")


def test_a_bfloat16_run_and_a_named_dtype_stay_narrow(sft, in_bfloat16, cli, tmp_path):
    sft |= {"model": in_bfloat16, "lr": None}
    inphase.train(**sft, dtype="bfloat16")
    inphase.train(**sft | {"out": tmp_path / "wide"})
    assert cli("export", tmp_path / "wide", out=tmp_path / "named", dtype="bfloat16")[0] == 0
    for folder in (sft["out"] / "model", tmp_path / "named"):
        assert {*dtypes(folder).values()} == {torch.bfloat16} == {load(folder).dtype}


@pytest.mark.parametrize("lr", [1e-5, 1e-3])
def test_a_bfloat16_run_exports_the_model_that_it_evaluated(sft, in_bfloat16, cli, lr):
    options = {"model": in_bfloat16, "dtype": "bfloat16", "steps": 20, "lr": lr}
    steps = inphase.train(**sft | options, eval_data=sft["data"])
    exported = {"model": sft["out"] / "model", "dtype": "bfloat16", "device": "cpu"}
    results = json.loads(cli("eval", **exported, data=sft["data"])[1])
    assert results["loss"] == steps[-1]["eval/sums-loss"]


def test_a_template_that_cannot_teach_stopping_is_named(sft, cli, tmp_path):
    (template := tmp_path / "plain.jinja").write_text(CHATML.replace("<|im_end|>", "\n"))
    assert "not teach the model to stop" in cli("train", **sft, chat_template=template)[2]
    assert "not teach" not in cli("train", **sft | {"out": tmp_path / "usual"})[2]


@pytest.mark.parametrize("generation", [None, {"eos_token_id": 0, "_from_model_config": True}])
def test_a_base_model_taught_chatml_stops_at_the_end_of_its_turn(sft, copy, cli, generation):
    edit(copy / "tokenizer_config.json", eos_token="<|endoftext|>", chat_template=None)
    if generation:
        (copy / "generation_config.json").write_text(json.dumps(generation))
    out, template = sft["out"], copy.with_name("chatml.jinja")
    template.write_text(CHATML)
    write_rows(sft["data"], [{"prompt": "hi", "completion": "ok"}])
    options = {"model": copy, "steps": 40, "lr": 1e-2, "chat_template": template}
    steps = inphase.train(
        **sft | options, eval_data=sft["data"], reward=lambda s: s.response == "ok"
    )
    assert steps[-1]["eval/sums"] == 1
    assert cli("export", out, out=out / "again")[0] == 0

    for folder in (out / "model", out / "again"):
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), load(folder)
        chat = [{"role": "user", "content": "hi"}]
        asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**asked, max_new_tokens=9)[0, asked["input_ids"].shape[1] :]
        assert tokenizer.decode(reply) == "ok<|im_end|>"
        assert model.generation_config.eos_token_id == [END_OF_TEXT, END_OF_TURN]


def test_so_does_its_adapter_on_the_base_model(sft, copy, cli):
    edit(copy / "tokenizer_config.json", eos_token="<|endoftext|>")
    write_rows(sft["data"], [{"prompt": "hi", "completion": "ok"}])
    inphase.train(**sft | {"model": copy, "steps": 60, "lr": 1e-2}, lora_rank=8)
    taught = {"model": copy, "adapter": sft["out"] / "adapter", "device": "cpu"}
    taught |= {"temperature": 0, "max_new_tokens": 9}
    assert cli("generate", **taught, prompt="hi")[:2] == (0, "ok\n")
    assert json.loads(cli("eval", **taught, data=sft["data"], reward="exact")[1])["reward"] == 1


def test_so_does_one_from_a_checkpoint_that_lists_no_stop_tokens(sft, copy, cli, tmp_path):
    edit(copy / "tokenizer_config.json", eos_token="<|endoftext|>")
    inphase.train(**sft | {"model": copy}, stop_token_ids=[7])
    drop_checksums(folder := sft["out"] / "checkpoints/step-000002")
    notes = json.loads(_engine.read_checkpoint(str(folder)).metadata)
    del notes["stop_tokens"]
    edit(folder / "state.json", notes=json.dumps(notes))
    assert cli("export", folder, out=tmp_path / "export")[0] == 0
    assert load(tmp_path / "export").generation_config.eos_token_id == [END_OF_TEXT, 7, END_OF_TURN]


def test_a_replaced_template_is_the_export_s_only_one(sft, copy, tmp_path):
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates/tool_use.jinja").write_text(CHATML)
    (template := tmp_path / "own.jinja").write_text(CHATML.replace("\n", ": "))
    inphase.train(**sft | {"model": copy}, chat_template=template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(sft["out"] / "model")
    assert tokenizer.chat_template == template.read_text()


def test_an_export_from_a_hub_id_has_every_file_that_serving_needs(sft, copy, monkeypatch):
    needed = ["processor_config.json", "added_tokens.json", "tokenizer.model", "LICENSE"]
    needed += ["Licence.md", "USE_POLICY.md", "modeling.py", "additional_chat_templates/rag.jinja"]
    for name in [*needed, "pytorch_model.bin", "original/consolidated.pth", "README.md"]:
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("{}")
    snapshot = copy.with_name("snapshot")

    def download(hub_id, revision, allow_patterns):
        names = [str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (snapshot / name).parent.mkdir(exist_ok=True, parents=True)
            shutil.copy(copy / name, snapshot / name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    inphase.train(**sft | {"model": "someone/tiny"})
    assert [name for name in needed if not (sft["out"] / "model" / name).exists()] == []
    assert not [*snapshot.rglob("*.bin"), *snapshot.rglob("*.pth")]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_that_are_not_finite_are_refused_at_loading(sft, copy, value, dtype):
    model = _engine.Model(str(copy), "cpu", "float32")
    before = model.logprobs([[1, 2, 3]])
    tensors = {k: (2 * x).to(dtype) for k, x in load_file(copy / "model.safetensors").items()}
    tensors[name := "model.layers.1.mlp.up_proj.weight"][37, 5] = value
    save_file(tensors, copy / "model.safetensors")
    for use in (
        lambda: inphase.load(copy),
        lambda: inphase.train(**sft | {"model": copy}),
        lambda: _engine.reload_weights(model, str(copy)),
        lambda: _engine.replace_weights(model, tensors),
    ):
        with pytest.raises(InputError, match=f"{name} holds NaN or infinity"):
            use()
    assert model.logprobs([[1, 2, 3]]) == before


def test_sft_does_not_drop_a_config_s_dropout_unasked(job, copy, tmp_path):
    edit(copy / "config.json", attention_dropout=0.1)
    job |= {"model": copy}
    with pytest.raises(InputError, match=r"sets attention_dropout.*--disable-dropout"):
        inphase.train(**job, algorithm="sft")
    inphase.train(**job, algorithm="sft", disable_dropout=True)
    assert len(inphase.train(**job | {"steps": 3}, algorithm="sft")) == 3
    # Sampling has no dropout anywhere, and RL must train the distribution that it samples from.
    inphase.train(**job | {"out": tmp_path / "grpo"}, reward="exact")
    assert inphase.load(copy).logprobs([[1, 2]])


def test_nor_an_adapter_s(sft, tmp_path):
    inphase.train(**sft, lora_rank=2)
    edit(sft["out"] / "adapter/adapter_config.json", lora_dropout=0.05)
    with pytest.raises(InputError, match=r"sets lora_dropout.*--disable-dropout"):
        inphase.train(**sft | {"out": tmp_path / "more"}, adapter=sft["out"] / "adapter")
