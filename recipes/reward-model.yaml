# A reward model from pairs. Afterwards, `--reward runs/reward-model/model` trains against it.
# The settings are common practice; they are not tuned on these weights.
#
#   inphase train recipes/reward-model.yaml --data pairs.jsonl --eval-data held_out_pairs.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/reward-model
algorithm: reward-model
center_rewards_coef: 0.01
max_length: 4096

batch_size: 64
lr: 1e-5
lr_schedule: linear
warmup_fraction: 0.05
