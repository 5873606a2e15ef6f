#!/bin/sh
# Prints how many compilers to run at once: one a core, as far as each can have 2.5 GB of memory.
set -eu

bytes=$(awk '/^MemAvailable:/ { printf "%.0f", $2 * 1024 }' /proc/meminfo)
container_limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || echo max)
if [ "$container_limit" != max ] && [ "$container_limit" -lt "$bytes" ]; then
  bytes=$container_limit
fi

# nproc would obey these, which are meant for the threads of one process.
unset OMP_NUM_THREADS OMP_THREAD_LIMIT
cores=$(nproc)
jobs=$((bytes / 2500000000))
echo $((jobs < 1 ? 1 : jobs < cores ? jobs : cores))
