# GRPO as in DAPO (Yu et al., 2025): a higher upper clip, every token weighed alike, no KL term,
# and groups whose rewards are all equal replaced by others.
# The settings are common practice for maths; they are not tuned on these weights.
#
#   inphase train recipes/dapo.yaml --data train.jsonl --eval-data test.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/dapo
system_prompt: Reason step by step, and put the final answer in \boxed{}.
reward: math
max_new_tokens: 4096

batch_size: 32
group_size: 16
updates_per_step: 4
eps_clip: 0.2
eps_clip_high: 0.28
loss_mean: token

dynamic_filter: nonzero-std
over_sampling: 64
# Surplus groups are carried on instead of discarded, and their older tokens are weighed by TIS.
partial_rollout: true
max_staleness: 2

lr: 1e-6
weight_decay: 0.1
