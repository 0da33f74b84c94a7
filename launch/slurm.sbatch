#!/usr/bin/env bash
# Slurm: save before the time limit, and requeue until the run is finished
#   WBGAN_SETUP=site.sh sbatch --account ACCOUNT --partition PARTITION --nodes 4 \
#     slurm.sbatch PRESET data.path=SHARDS run.dir=RUN
#
# Options given to sbatch replace those below. Keep one task per GPU.
# WBGAN_SETUP names a file to source first, such as to load modules and activate an environment.
#SBATCH --job-name=wbgan
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

echo "=== $(date -Iseconds) job $SLURM_JOB_ID, restart ${SLURM_RESTART_COUNT:-0}, on $SLURM_JOB_NODELIST"
if [[ -n $WBGAN_SETUP ]]; then
  source -- "$WBGAN_SETUP" || exit
fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}

# Slurm has cancelled the job, or is requeueing it itself. Bash runs the trap after srun has returned.
trap 'exit 143' TERM

# In an array, one task's job ID is also the array's ID, and would select every task.
array_task_id=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job_id=${array_task_id:-$SLURM_JOB_ID}

# --wait kills a hung task 120 s after the first task exits.
srun_options=(--cpus-per-task="$SLURM_CPUS_PER_TASK" --wait=120)

# With a time limit of M:SS, --signal would stop every start almost at once.
if [[ $(squeue --noheader --jobs="$job_id" --format=%l) == ?:?? ]]; then
  echo "--time is under 10 minutes, so this job ignores SIGUSR1, trains until the limit and does not requeue itself."
  srun "${srun_options[@]}" bash -c 'trap "" USR1; exec wbgan train "$@"' wbgan "$@"
  exit
fi

srun "${srun_options[@]}" wbgan train "$@"
exit_code=$?

if wbgan should-requeue "$@"; then
  scontrol requeue "$job_id" || exit
fi
exit "$exit_code"
