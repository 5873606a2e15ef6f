# SFT with Muon on the hidden matrices. Its updates are sized like AdamW's, so the rate is the same.
# The settings are common practice; they are not tuned on these weights.
#
#   inphase train recipes/sft-muon.yaml --data chats.jsonl

model: Qwen/Qwen3.5-0.8B
out: runs/sft-muon
algorithm: sft
optimizer: muon

batch_size: 64
lr: 1e-5
lr_schedule: cosine
warmup_fraction: 0.05
