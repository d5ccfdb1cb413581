#!/usr/bin/env bash
# From the checkout: sbatch configs/train.sbatch configs/fashion_mnist.yaml
# One task per node: each is a launcher, which starts a rank for each of the node's devices.
#SBATCH --job-name=dtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail

# srun hands this to every node. The node count, node ranks and coordinator come from SLURM.
DTRAIN_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export DTRAIN_SECRET

srun build/bin/dtrain launch --nproc-per-node auto --max-restarts 3 "$@"
