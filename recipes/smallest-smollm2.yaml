# GRPO teaches a pretrained model to pick the smallest of three numbers, on a CPU.
# docs/results.md has the curve.
#
#   python recipes/smallest.py
#   inphase train recipes/smallest-smollm2.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/smallest
device: cpu

data: runs/smallest-data/train.jsonl
eval_data: runs/smallest-data/held_out.jsonl
reward: smallest.py:reward
# Asked in a chat, this model opens with a paragraph, which a CPU has no time for.
apply_chat_template: false

steps: 40
batch_size: 8
group_size: 8
# A space, two digits, and one more token to show that the number has ended.
max_new_tokens: 4
temperature: 0.8
lr: 1e-5

eval_every: 10
