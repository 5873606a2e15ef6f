# PPO with a critic. The critic is a second copy of the model, so this takes twice the memory.
# The settings are common practice for maths; they are not tuned on these weights.
#
#   inphase train recipes/ppo.yaml --data train.jsonl --eval-data test.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/ppo
system_prompt: Reason step by step, and put the final answer in \boxed{}.
reward: math
max_new_tokens: 4096

algorithm: ppo
batch_size: 256
group_size: 1
updates_per_step: 4
gamma: 1.0
gae_lambda: 1.0
value_clip: 0.2
critic_warmup_steps: 1

lr: 1e-6
critic_lr: 1e-5
