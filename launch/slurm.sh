#!/usr/bin/env bash
# A Slurm job that saves and resumes when it is pre-empted or nears its time limit. Activate the environment, then:
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=96 --time=4:00:00 launch/slurm.sh recipe=NAME [key=value ...]
# The run folder is runs/slurm-JOB unless run.dir is given. PROCESSES sets the ranks on each node.
#SBATCH --job-name=trainer
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail
if [ -z "${SLURM_JOB_ID:-}" ] || ! command -v torchrun >/dev/null; then
  echo "Activate the trainer's environment (source .venv/bin/activate), and submit this script with sbatch." >&2
  exit 2
fi
case " $* " in *" run.dir="*) ;; *) set -- "$@" "run.dir=runs/slurm-$SLURM_JOB_ID" ;; esac
# Slurm's name for a node needn't be a host name, so ask for its address.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
FIRST_HOST=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export FIRST_HOST PORT=$((20000 + SLURM_JOB_ID % 10000))
# How long torchrun lets the ranks save. Releases that don't read this allow 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

out_of_time=""
trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1 # This reaches the ranks, and not this script.
trap : TERM                                                      # Pre-empted or cancelled: wait while they save.

# One task a node, with all its cores and GPUs. The trainer shares those among the ranks, by NUMA node.
# shellcheck disable=SC2016 # Each node expands these.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --cpu-bind=none --kill-on-bad-exit=0 bash -c '
  exec torchrun --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" --master-addr="$FIRST_HOST" --master-port="$PORT" \
    --nproc-per-node="${PROCESSES:-gpu}" -m trainer "$@"' torchrun "$@" &
step=$!
# A trap interrupts `wait`.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?
if [ -n "$out_of_time" ] && [ "$status" != 0 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
