# GRPO on a LoRA adapter. The KL reference is the frozen model, and takes no more memory.
# The settings are common practice for maths; they are not tuned on these weights.
#
#   inphase train recipes/lora.yaml --data train.jsonl --eval-data test.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/lora
system_prompt: Reason step by step, and put the final answer in \boxed{}.
reward: math
max_new_tokens: 4096

lora_rank: 32
batch_size: 32
group_size: 8
kl_loss_coef: 0.001

# An adapter wants about ten times the rate of the whole model.
lr: 1e-5
