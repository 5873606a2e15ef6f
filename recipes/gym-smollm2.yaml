# GRPO teaches a pretrained model a task of reasoning-gym, on a CPU and with no data file.
# docs/results.md has the curve.
#
#   pip install 'inphase[reasoning-gym]'
#   inphase train recipes/gym-smollm2.yaml

model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/gym
device: cpu

# Sums and differences of two-digit numbers. The prompt ends in "=", and needs no instruction.
data: reasoning-gym:chain_sum?max_terms=2&min_digits=2&max_digits=2&instruction=&size=1000
eval_data: reasoning-gym:chain_sum?max_terms=2&min_digits=2&max_digits=2&instruction=&size=100
reward: reasoning-gym
# Asked in a chat, this model opens with a paragraph, which a CPU has no time for.
apply_chat_template: false
# A space, three digits or a sign and two, and the end of the reply.
max_new_tokens: 5

steps: 15
batch_size: 8
group_size: 8
temperature: 0.8
lr: 5e-6
