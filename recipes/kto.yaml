# KTO on single replies, each labelled true or false.
# The settings are common practice; they are not tuned on these weights.
#
#   inphase train recipes/kto.yaml --data verdicts.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/kto
algorithm: kto
beta: 0.1
max_length: 4096

# Where one kind of reply is rarer, raise its weight until both kinds weigh about the same in all.
desirable_weight: 1.0
undesirable_weight: 1.0

batch_size: 64
lr: 1e-6
warmup_fraction: 0.1
