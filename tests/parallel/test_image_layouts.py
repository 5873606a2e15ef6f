"""With images, too, every layout gives one device's gradients, weights and metrics."""

import functools

import pytest
from edge_support import write_rows
from image_support import image_rows, picture, write_vision_model
from parallel_checks import assert_same_training, parse_layout
from parallel_ranks import parity_reward, train


class Screen:
    def __init__(self, sample):
        self.shots = [picture(2, 3, sample.index)]

    def step(self, message):
        return self.shots.pop() if self.shots else None


GRPO = {"algorithm": "grpo", "reward": parity_reward, "group_size": 3, "max_new_tokens": 6}
JOBS = {
    "sft": {"algorithm": "sft", "vision": "train"},
    "grpo": GRPO | {"vision": "train", "kl_loss_coef": 0.3},
    "lora": GRPO | {"lora_rank": 2, "sample_ahead": 1},
    "screens": GRPO | {"environment": Screen},
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, device):
    @functools.cache
    def run(model, job):
        root = tmp_path_factory.mktemp("alone")
        rows = write_rows(root / "rows.jsonl", image_rows(10))
        options = {"model": write_vision_model(root / "model", model), "data": rows}
        options |= {"eval_data": rows, "device": device, "dtype": "float32", "steps": 2}
        options |= {"batch_size": 5, "microbatch_tokens": 50, "shuffle": False, "save_every": 1}
        options |= {"lr": 3e-3, "adam_beta1": 0, "adam_eps": 1e-2} | JOBS[job]
        train(1, options | {"out": root / "run"})
        return options, root / "run"

    return run


@pytest.mark.mostly_slow(quick=1)
@pytest.mark.parametrize(
    ("layout", "model", "job"),
    [
        ("tp2+sp", "dense", "sft"),
        ("tp2+pp2", "dense", "grpo"),
        ("dp2+fsdp+cp2", "dense", "sft"),
        ("dp3+overlap", "dense", "grpo"),
        ("dp2+fsdp+ep2", "experts", "lora"),
        ("dp2+tp2", "dense", "screens"),
    ],
)
def test_two_steps_match_one_device(alone, layout, model, job, tmp_path):
    (options, expected), (ranks, flags) = alone(model, job), parse_layout(layout)
    train(ranks, options | flags | {"out": tmp_path})
    assert_same_training(tmp_path, expected, steps=(1, 2))
