"""Trains one small model on real text: in bfloat16, in FP8, and with transformers.

transformers keeps float32 masters, and computes under bfloat16 autocast. All three start from the
same weights and see the same rows. It prints the mean loss of every 20 steps.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable

import inphase
import torch
import transformers
from byte_model import model_config, rows_of_text

LAYERS, ROWS, LENGTH = 4, 8, 512
RATE, WARMUP_STEPS, BETAS, EPSILON, CLIP = 2e-4, 20, (0.9, 0.95), 1e-8, 1.0
WINDOW = 20

# From a batch and a learning rate to the mean loss before the update.
Step = Callable[[list[list[int]], float], float]


def ours(folder: str, device: str, quantization: str) -> Step:
    trainer = inphase.Trainer(
        folder,
        device=device,
        dtype="bfloat16",
        quantization=quantization,
        adam_beta1=BETAS[0],
        adam_beta2=BETAS[1],
        adam_eps=EPSILON,
        weight_decay=0,
        clip_grad=CLIP,
    )
    weights = [1 / (ROWS * (LENGTH - 1))] * LENGTH

    def step(batch: list[list[int]], rate: float) -> float:
        result = trainer.forward_backward([{"input_ids": ids, "weights": weights} for ids in batch])
        trainer.optim_step(rate)
        return result.loss

    return step


def theirs(folder: str, device: str) -> Step:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(
        device
    )
    optimizer = torch.optim.AdamW(model.parameters(), betas=BETAS, eps=EPSILON, weight_decay=0)

    def step(batch: list[list[int]], rate: float) -> float:
        ids = torch.tensor(batch, device=device)
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    rows = rows_of_text(LENGTH)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**model_config(args.device, LAYERS))
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
        sides = {
            "transformers": theirs(folder, args.device),
            "bfloat16": ours(folder, args.device, "none"),
            "FP8": ours(folder, args.device, "fp8"),
        }
    for name, step in sides.items():
        losses = [
            step(rows[index * ROWS : (index + 1) * ROWS], RATE * min((index + 1) / WARMUP_STEPS, 1))
            for index in range(args.steps)
        ]
        means = (statistics.fmean(losses[at : at + WINDOW]) for at in range(0, args.steps, WINDOW))
        print(f"| {name} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
