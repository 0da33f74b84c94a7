#!/usr/bin/env bash
# Elastic training: resume from the last checkpoint when a node joins or leaves
# On each node:
#   HEAD=first-node:29400 NODES=2:4 bash elastic.sh PRESET data.path=SHARDS
#
# HEAD       The rendezvous endpoint. That node must stay up.
# NODES      A node count, or MIN:MAX. Every possible GPU count must divide train.batch_size.
# PROCESSES  Processes per node. Default: one per GPU.
# RESTARTS   The maximum number of restarts. Default: 10.
# ADDRESS    This node's address, if the others cannot reach it by its host name.
set -euo pipefail
: "${HEAD:?Set HEAD=host:port, the rendezvous endpoint}" "${NODES:?Set NODES, such as 4 or 2:4}"

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 # otherwise restarted ranks read stale addresses from the store
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120} # seconds to save a checkpoint

options=(--nnodes "$NODES" --nproc-per-node "${PROCESSES:-gpu}" --max-restarts "${RESTARTS:-10}")
options+=(--rdzv-backend c10d --rdzv-endpoint "$HEAD" --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGUSR1)
if [[ -n ${ADDRESS:-} ]]; then
  [[ $ADDRESS == "${HEAD%:*}" ]] && is_head=1 || is_head=0
  options+=(--local-addr "$ADDRESS" --rdzv-conf "is_host=$is_head")
fi
exec torchrun "${options[@]}" -m wbgan_dist train "$@"
