#!/bin/sh
# Trains under DeepSpeed's launcher, on this machine's GPUs:
#   launch/deepspeed.sh --model llama-350m --zero-stage 2 --out runs/350m
# Its own options go in DEEPSPEED_OPTIONS, such as "--hostfile hosts". eftdist writes the ZeRO config from its flags.
# shellcheck disable=SC2086
exec deepspeed $DEEPSPEED_OPTIONS --no_local_rank --module eftdist pretrain --engine deepspeed --resume "$@"
