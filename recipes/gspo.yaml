# GSPO (Zheng et al., 2025): one probability ratio for each reply, which needs a far narrower clip.
# The settings are common practice for maths; they are not tuned on these weights.
#
#   inphase train recipes/gspo.yaml --data train.jsonl --eval-data test.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/gspo
system_prompt: Reason step by step, and put the final answer in \boxed{}.
reward: math
max_new_tokens: 4096

algorithm: gspo
batch_size: 32
group_size: 8
updates_per_step: 4
eps_clip: 3e-4
eps_clip_high: 4e-4

lr: 1e-6
