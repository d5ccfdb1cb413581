#!/usr/bin/env bash
# From the checkout: sbatch --time=4:00:00 configs/train.sbatch configs/fashion_mnist.yaml
# The arguments are those of `dtrain launch`, so a Python script can stand in place of the config.
# Shortly before its time limit the job saves and requeues itself, and it then goes on from there.
# Nodes beyond --nnodes are spares: sbatch --nodes=5 configs/train.sbatch --nnodes 4 train.py
#SBATCH --job-name=dtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

dtrain=${DTRAIN:-build/bin/dtrain}
# A requeued job keeps its id. In an array, SLURM_JOB_ID alone can mean all of the tasks.
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
run=${RUN_DIR:-runs/slurm-$job}

# srun hands this to every node. The node count, node ranks and coordinator come from SLURM.
DTRAIN_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export DTRAIN_SECRET

# The warning of the time limit leads to a requeue, unlike scancel or `dtrain stop`.
is_out_of_time=false
trap 'is_out_of_time=true; "$dtrain" stop "$run" || scancel --signal=TERM "$job"' USR1

# Each task is a launcher, which starts a rank for each of its node's devices. A node that fails, or
# the first launcher to exit, must not take the others along. SLURM sends no replacement for a node,
# so the wait for one is short.
srun --no-kill --wait=0 --kill-on-bad-exit=0 "$dtrain" launch --run-dir "$run" --resume \
  --nproc-per-node auto --max-restarts 3 --shutdown-timeout 120 --rdzv-conf join_timeout=120 "$@" &

# The shell acts on a signal at once only within `wait`, which the signal then cuts short.
status=0
wait $! || status=$?
if $is_out_of_time; then
  status=0
  wait $! || status=$?
  if ((status == 143)); then scontrol requeue "$job"; fi
fi

# srun counts a lost node as a failure, though the job may have done without it.
if (($(squeue --noheader --jobs "$job" --format=%D) < SLURM_JOB_NUM_NODES)); then
  verdict=$("$dtrain" status --json "$run")
  case $verdict in
    *'"state":"succeeded"'*) status=0 ;;
    # With --no-kill, SLURM no longer requeues a job that has too few nodes left.
    *'"state":"failed"'*) scontrol requeue "$job" ;;
  esac
fi
exit "$status"
