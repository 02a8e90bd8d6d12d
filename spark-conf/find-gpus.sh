#!/bin/sh
# Spark's GPU discovery script: prints the torch device indices of the GPUs that are visible to this executor.
set -eu

if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
  gpus=$(echo "$CUDA_VISIBLE_DEVICES" | tr , '\n')
else
  gpus=$(nvidia-smi --query-gpu=index --format=csv,noheader)
fi
addresses=$(echo "$gpus" | awk 'NF { printf "%s\"%d\"", n ? "," : "", n; n++ }')
echo "{\"name\": \"gpu\", \"addresses\": [$addresses]}"
