# DPO on rows of a prompt, a chosen reply and a rejected one.
# The settings are common practice; they are not tuned on these weights.
#
#   inphase train recipes/dpo.yaml --data pairs.jsonl --eval-data held_out_pairs.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/dpo
algorithm: dpo
beta: 0.1
max_length: 4096

batch_size: 64
lr: 1e-6
lr_schedule: cosine
warmup_fraction: 0.1
