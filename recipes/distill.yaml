# On-policy distillation: the student's own replies are drawn towards a larger model of its family.
# The reward only measures. To learn from it too, pass --algorithm grpo.
# The settings are common practice for maths; they are not tuned on these weights.
#
#   inphase train recipes/distill.yaml --data train.jsonl --eval-data test.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/distill
system_prompt: Reason step by step, and put the final answer in \boxed{}.
reward: math
max_new_tokens: 4096

algorithm: distill
teacher: Qwen/Qwen3.5-9B
batch_size: 64
group_size: 4
loss_mean: token

lr: 1e-5
