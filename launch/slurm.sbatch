#!/usr/bin/env bash
#SBATCH --job-name=latentvla
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Trains on a Slurm cluster's GPUs. Ten minutes before the time limit, Slurm sends the tasks SIGTERM: they save a
# checkpoint, and this script requeues the job. See docs/clusters.md.
set -euo pipefail

print_usage() {
    cat <<'END'
usage: sbatch [SBATCH FLAG...] launch/slurm.sbatch [OPTION...] --config=... [--workdir=...] [TRAIN FLAG...]
       bash launch/slurm.sbatch --install | --dry-run ...

Run it from the checkout, on a disk that all nodes share.

  --python=PATH     the Python of an environment that has the package; default: install one in runs/venv-3.14
  --max-requeues=N  default: 20
  --install         only install, for clusters whose compute nodes cannot reach a package index
  --dry-run         print the commands, and run none
END
}

readonly VENV=$PWD/runs/venv-3.14

log_message() { echo "slurm.sbatch: $*" >&2; }
exit_with_usage_error() { log_message "$*"; exit 2; }

run_command() {
    if [[ -n $dry_run ]]; then
        printf '%q ' "$@" && echo
    else
        "$@"
    fi
}

# Installs only if pyproject.toml has changed. Concurrent jobs are serialized if the file system supports locks.
install_package() (
    if [[ -z $dry_run ]]; then
        mkdir -p "$VENV"
        exec 9>"$VENV/.lock"
        flock 9 || true
    fi
    cmp -s pyproject.toml "$VENV/installed.toml" && exit
    run_command python3.14 -m venv "$VENV"
    run_command "$VENV/bin/python" -m pip install --quiet --editable '.[cuda]'
    run_command cp pyproject.toml "$VENV/installed.toml"
)

requeue_job() {
    local restart_count=${SLURM_RESTART_COUNT:-0}
    # scancel and preemption also send SIGTERM. A canceled job must not be requeued, and Slurm requeues a preempted one.
    if [[ -n $is_terminating || $(squeue --noheader "--jobs=$SLURM_JOB_ID" --format=%T || echo RUNNING) != RUNNING ]]
    then
        log_message "Slurm is ending this job. The same command resumes from its last checkpoint."
    elif ((restart_count >= max_requeues)); then
        log_message "Not requeued: --max-requeues=$max_requeues is exhausted. The same command resumes the run."
    else
        log_message "Requeueing, to resume from the last checkpoint."
        scontrol requeue "$SLURM_JOB_ID"
    fi
}

python='' max_requeues=20 only_install='' dry_run='' is_terminating=''
while (($#)); do
    case $1 in
        --python=*) python=${1#*=} ;;
        --max-requeues=*) max_requeues=${1#*=} ;;
        --install) only_install=yes ;;
        --dry-run) dry_run=yes ;;
        -h | --help) print_usage && exit ;;
        --) shift && break ;;
        *) break ;;
    esac
    shift
done
for flag in "$@"; do
    [[ ! $flag =~ ^--(python|max-requeues|install|dry-run)(=|$) ]] ||
        exit_with_usage_error "Pass $flag before the training flags, with any value after =."
done
[[ $max_requeues =~ ^(0|[1-9][0-9]{0,8})$ ]] ||
    exit_with_usage_error "--max-requeues must be a non-negative integer, not $max_requeues."
# sbatch runs a copy of this file, so the checkout is the working directory, not the script's directory.
[[ -f launch/train.py ]] || exit_with_usage_error "$PWD is not a checkout. Submit from one, or pass sbatch --chdir."
if [[ -n $only_install ]]; then
    install_package
    exit
fi
(($#)) || exit_with_usage_error "Pass --config and the other training flags. See --help."
[[ -n ${SLURM_JOB_ID-} || -n $dry_run ]] ||
    exit_with_usage_error "SLURM_JOB_ID is not set. Submit this script with sbatch, or pass --dry-run."

# JAX assigns the node's i-th GPU to the task with SLURM_LOCALID=i, so each GPU has a task, and all are visible to it.
node_count=${SLURM_JOB_NUM_NODES:-1} task_count=${SLURM_NTASKS_PER_NODE:-8} cpu_count=${SLURM_CPUS_PER_TASK:-8}
gpu_count=${SLURM_GPUS_ON_NODE:-$task_count}
((task_count <= gpu_count)) ||
    exit_with_usage_error "$task_count tasks exceed a node's $gpu_count GPUs. Pass sbatch --ntasks-per-node=$gpu_count."
((task_count == gpu_count)) ||
    log_message "Only $task_count of a node's $gpu_count GPUs are used. Pass sbatch --ntasks-per-node=$gpu_count."

if [[ -z $python ]]; then
    install_package
    python=$VENV/bin/python
fi

trap 'is_terminating=yes' TERM
status=0
# A task is not killed when another exits, because it may still be writing its shard of the checkpoint.
run_command srun "--ntasks=$((node_count * task_count))" "--ntasks-per-node=$task_count" "--cpus-per-task=$cpu_count" \
    --kill-on-bad-exit=0 --wait=0 --label "$python" -u launch/train.py --distributed "$@" || status=$?
case $status in
    0) ;;
    143) requeue_job ;;
    *) log_message "Training failed with status $status, and is not requeued." ;;
esac
exit $status
