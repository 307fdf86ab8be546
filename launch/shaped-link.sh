#!/bin/sh
# Two nodes on this machine, each in a network namespace, with a real slow link between them. Needs root.
#   launch/shaped-link.sh 100mbit --model llama-9m --out runs/link
if [ "$#" -lt 1 ]; then
  echo "usage: $0 RATE [flags of eftdist scale]" >&2
  exit 2
fi
rate=$1
shift
exec eftdist scale --link "$rate" --nodes 1,2 --scaling strong "$@"
