#!/bin/sh
# Starts one node of a run. Run this on each machine, with the same settings and its own number:
#   launch/node.sh 0 2 192.168.1.10 --model llama-350m --exchange onebit --out runs/350m
#   launch/node.sh 1 2 192.168.1.10 --model llama-350m --exchange onebit --out runs/350m
if [ "$#" -lt 3 ]; then
  echo "usage: $0 NODE_RANK NODES NODE_0_ADDRESS [flags of eftdist pretrain]" >&2
  exit 2
fi
rank=$1 nodes=$2 address=$3
shift 3
exec eftdist pretrain --nodes "$nodes" --node-rank "$rank" --master-addr "$address" --resume --max-restarts 3 "$@"
