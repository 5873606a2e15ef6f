# GRPO on GSM8K for one H100. The settings are common practice rather than tuned.
#
# Get train.jsonl and test.jsonl from grade_school_math/data in
# https://github.com/openai/grade-school-math, then:
#
#   inphase train recipes/gsm8k-qwen3.5.yaml --data train.jsonl --eval-data test.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/gsm8k

prompt_key: question
label_key: answer
system_prompt: Reason step by step, and put the final answer in \boxed{}.
chat_template_kwargs: {enable_thinking: false}
reward: math

epochs: 1
batch_size: 32
group_size: 8
max_new_tokens: 1024
eps_clip_high: 0.28

lr: 1e-6
weight_decay: 0.1
adam_beta2: 0.98

eval_every: 20
save_every: 20
