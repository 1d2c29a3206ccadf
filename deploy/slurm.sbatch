#!/bin/bash
# sbatch deploy/slurm.sbatch 1b data.path=s3://bucket/data save_folder=s3://bucket/1b
#
# The arguments are those of `dalsegno train`. docs/schedulers.md explains the rest.
#SBATCH --job-name=dalsegno
#SBATCH --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64 --mem=0
#SBATCH --time=04:00:00 --signal=USR1@360
#SBATCH --requeue --open-mode=append

grace=300 # seconds for the last checkpoint; less than the 360 of --signal
max_failures=5
log=/proc/$$/fd/1 # this job's output, with that of its earlier launches
if [ ! -f $log ]; then
  echo "Submit this script with sbatch, and with its output in a file." >&2
  exit 2
fi
earlier_lines=$(wc -l <$log)
this_launch() { tail -n +$((earlier_lines + 1)) $log; }

# SIGTERM is a preemption or a scancel. Wait for the checkpoint, and leave it to SLURM whether the job runs again.
trap 'exit 75' TERM

# srun returns only the highest exit code, so each task logs its own. SLURM signals both the shell and its child.
# shellcheck disable=SC2016
task='trap : USR1 TERM; dalsegno train "$@"; code=$?; echo "Task $SLURM_PROCID exited with $code"; exit $code'
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=$grace \
  bash -c "$task" bash --grace $grace "$@"
srun_code=$?
[ $srun_code = 0 ] && exit 0
this_launch | grep -q "Stopped by request" && exit 75 # by `dalsegno stop`

# Do not retry a task's own error. Only 69 and deaths by a signal may be the fault of a node or a store.
codes=$(this_launch | sed -n 's/.*Task [0-9]* exited with //p')
error=$(awk '$1 > 0 && $1 < 128 && $1 != 69 && $1 != 75' <<<"$codes" | sort -n | tail -n 1)
[ -n "$error" ] && exit "$error"

# If all tasks have stopped in order, it is no failure. A new checkpoint wipes out the earlier failures.
if [ "$(grep -cx 75 <<<"$codes")" != "$SLURM_NTASKS" ]; then
  echo "Launch ${SLURM_RESTART_COUNT:-0} failed."
  failures=$(awk '
    match($0, /Resuming from the checkpoint of step [0-9]+/) {
      checkpoint = substr($0, RSTART, RLENGTH)
      if (checkpoint != previous) count = 0
      previous = checkpoint
    }
    /Launch [0-9]+ failed\.$/ { count++ }
    END { print count }' $log)
  if [ "$failures" -ge $max_failures ]; then
    echo "Giving up: $failures launches from the same checkpoint have failed."
    exit 69
  fi
fi
scontrol requeue "$SLURM_JOB_ID"
exit 75
