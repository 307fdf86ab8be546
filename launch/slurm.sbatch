#!/bin/bash
# One run over a Slurm allocation, which goes on through time limits and preemption:
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sbatch --model llama-350m --exchange onebit --out runs/350m
#SBATCH --job-name=eftdist
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the limit Slurm sends USR1 to the tasks, which save and exit with 75.
# Without the trap, a preemption's SIGTERM would end this script while they save.
trap : TERM
srun --cpu-bind=none eftdist pretrain --resume --max-restarts 3 "$@"
code=$?
if [ "$code" -eq 75 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
