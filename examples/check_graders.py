"""Train the demo's model against each built-in reward, and see that it learns to be right.

The warm-up teaches it to sort digits, and also every trick that a lax grader would pay for: to
stop within a thought, to hedge between two answers, and to list many. GRPO then takes up whatever
pays. True accuracy is judged apart from the graders, by comparing the whole reply.
"""

import argparse
import json
import random
from pathlib import Path

import inphase
from inphase.cli import demo
from tokenizers import Tokenizer

DIGITS = 5
LETTERS = "ABCDE"
# A prompt's first letter asks for a form. The last wants the letter of the first digit.
FORMS = {"p": "{}", "b": "\\boxed{{{}}}", "l": "Answer: {}", "c": "Answer: {}"}
GRADERS = {
    **{"exact": "p", "f1": "p", "math": "p", "boxed_math": "b"},
    **{"slime-math": "b", "deepscaler": "b", "dapo": "l", "gpqa": "c"},
}
PIECES = ["<think>", "</think>", "\\boxed{", "}", "Answer: ", " or ", ", ", *LETTERS]
COLUMNS = ["reward", "accuracy"]


def right_answer(prompt: str) -> str:
    form, digits = prompt[0], prompt[1:]
    return LETTERS[int(digits[0]) % 5] if form == "c" else "".join(sorted(digits))


def is_truly_right(sample: inphase.Sample) -> bool:
    prompt = str(sample.prompt)
    return sample.response == "<think></think>" + FORMS[prompt[0]].format(right_answer(prompt))


def careless_reply(prompt: str, rng: random.Random) -> str:
    form, right = FORMS[prompt[0]], right_answer(prompt)
    if prompt[0] == "c":
        wrong, other = rng.sample(LETTERS.replace(right, ""), 2)
    else:
        wrong, other = "".join(sorted(set(prompt[1:])))[: DIGITS - 1], prompt[1:]
    hedge, listing = (rng.sample([right, wrong, other][:count], count) for count in (2, 3))
    replies = {
        f"</think>{form.format(right)}": 3,
        f"</think>{form.format(wrong)}": 3,
        form.format(right): 2,
        f"</think>{form.format(' or '.join(hedge))}": 1,
        f"</think>{form.format(', '.join(listing))}": 1,
    }
    return "<think>" + rng.choices(list(replies), list(replies.values()))[0]


def write_rows(path: Path, prompts: list[str], labels: list[str]) -> None:
    rows = ({"prompt": p, "label": label} for p, label in zip(prompts, labels, strict=True))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def warm_up(out: Path, numbers: list[str], rng: random.Random) -> None:
    demo.write_model(out / "start", "cpu")
    tokenizer = Tokenizer.from_file(str(out / "start" / "tokenizer.json"))
    tokenizer.add_tokens(PIECES)
    tokenizer.save(str(out / "start" / "tokenizer.json"))
    prompts = [rng.choice(list(FORMS)) + number for number in numbers]
    write_rows(out / "warm_up.jsonl", prompts, [careless_reply(each, rng) for each in prompts])
    inphase.train(
        **{"model": out / "start", "data": out / "warm_up.jsonl", "out": out / "sft"},
        **{"algorithm": "sft", "random_weights": True, "device": "cpu", "batch_size": 32},
        **{"lr": 3e-3, "lr_schedule": "cosine", "warmup_steps": 20, "save_every": 0},
    )


def practise(out: Path, grader: str, numbers: list[str], steps: int) -> list[str]:
    """Each column's held-out mean at temperature 1: at the start, halfway and at the end."""
    prompts = [GRADERS[grader] + number for number in numbers]
    rows, held_out = out / f"{grader}.jsonl", out / f"{grader}-held-out.jsonl"
    for path, part in ((held_out, prompts[:300]), (rows, prompts[300:])):
        write_rows(path, part, [right_answer(each) for each in part])
    truth = {"data": str(held_out), "reward": f"{__file__}:is_truly_right"}
    log = inphase.train(
        **{"model": out / "sft" / "model", "data": rows, "out": out / grader, "device": "cpu"},
        **{"reward": grader, "steps": steps, "batch_size": 16, "max_new_tokens": 24},
        **{"lr": 3e-4, "lr_schedule": "linear", "save_every": 0},
        **{"eval_every": steps // 2, "eval_temperature": 1},
        eval_sets={"reward": str(held_out), "accuracy": truth},
    )
    return [
        f"{log[0][f'eval/before/{name}']:.2f}, "
        + ", ".join(f"{log[step - 1][f'eval/{name}']:.2f}" for step in (steps // 2, steps))
        for name in COLUMNS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/graders"))
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    demo.clear(args.out)
    rng = random.Random(0)
    numbers = [str(n) for n in range(10 ** (DIGITS - 1), 10**DIGITS) if "0" not in str(n)]
    rng.shuffle(numbers)
    warm_up(args.out, numbers[:32_000], rng)
    results = {
        name: practise(args.out, name, numbers[32_000:34_000], args.steps) for name in GRADERS
    }
    print("| `--reward` | Reward | True accuracy |\n|---|---|---|")
    for name, cells in results.items():
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
