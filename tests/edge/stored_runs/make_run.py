"""Writes a small stopped run with the installed inphase, to test later releases against.

    python make_run.py FOLDER

FOLDER gets `model/`, `rows.jsonl`, `reward.py`, `recipe.yaml`, `run/` as stopped after two of four
steps, and the weights of that moment and of an unbroken run. Its path is stored in the run.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import inphase
from inphase import _engine
from inphase.cli import main
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<unk>", "<end>", "<user>", "<assistant>", *"0123456789+="]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
REWARD = "def reward(sample):\n    return sum(sample.tokens) % 3\n"
RECIPE = """\
model: model
data: rows.jsonl
reward: reward.py:reward
device: cpu
algorithm: ppo
steps: 4
batch_size: 2
group_size: 2
max_new_tokens: 12
over_sampling: 5
partial_rollout: true
sample_ahead: 1
correction: none
lr: 1e-2
adam_eps: 1e-4
tensorboard: false
save_groups: 1
"""


def write_model() -> None:
    Path("files").mkdir()
    Path("files/config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.save("files/tokenizer.json", pretty=False)
    settings = {"eos_token": "<end>", "chat_template": TEMPLATE}
    Path("files/tokenizer_config.json").write_text(json.dumps(settings))
    _engine.Model("files", "cpu", "float32", 0).export("model")
    shutil.rmtree("files")


def train_two_steps() -> None:
    from inphase.training.hooks import Hooks

    after_step = Hooks.after_step

    def stop_after_two(hooks: Hooks, step: int, metrics: dict[str, float]) -> None:
        after_step(hooks, step, metrics)
        if step == 2:
            raise KeyboardInterrupt

    Hooks.after_step = stop_after_two
    with suppress(KeyboardInterrupt):
        inphase.train("recipe.yaml", out="run")
    Hooks.after_step = after_step


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_model()
    rows = [{"prompt": f"{a}+{a + 1}=", "label": 2 * a + 1} for a in range(8)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("reward.py").write_text(REWARD)
    Path("recipe.yaml").write_text(RECIPE)
    train_two_steps()
    main(["export", "run", "--out", "stopped"])
    inphase.train("recipe.yaml", out="unbroken")
    os.rename("stopped/model.safetensors", "step-2.safetensors")
    os.rename("unbroken/model/model.safetensors", "step-4.safetensors")
    for folder in ("stopped", "unbroken"):
        shutil.rmtree(folder)
