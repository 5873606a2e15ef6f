#!/usr/bin/env bash
# Terminal-Bench against `inphase serve`. The harness runs the model's commands in its containers, so
# this needs Docker and `pip install terminal-bench`. Further arguments go to `tb run`.
#
#   inphase serve --model runs/first/model &
#   examples/agents/terminal_bench.sh --task-id hello-world
set -euo pipefail

OPENAI_API_KEY="${INPHASE_API_KEY:-unused}" exec tb run \
  --dataset terminal-bench-core==0.1.1 \
  --agent terminus-2 \
  --model openai/policy \
  --agent-kwarg api_base="${INPHASE_URL:-http://127.0.0.1:30000}/v1" \
  "$@"
