#!/usr/bin/env bash
# Trains on a Cloud TPU slice and resumes the run after preemptions. See docs/clusters.md.
# This script runs on the user's machine, so it must work with macOS's Bash 3.2. The workers run tpu_worker.sh.
set -euo pipefail

print_usage() {
    cat <<'END'
usage: launch/tpu_pod.sh --name=SLICE --zone=ZONE [OPTION...] -- --config=... --workdir=gs://... [TRAIN FLAG...]
       launch/tpu_pod.sh --name=SLICE --zone=ZONE --stop | --delete

  --type=TYPE         such as v5p-32 or v6e-256; needed to create the slice, or to recreate it
  --spot              create it from Spot capacity
  --project=ID        default: gcloud's
  --version=IMAGE     default: the TPU software version for --type
  --create-flag=FLAG  an additional flag for `gcloud compute tpus tpu-vm create`; may be repeated
  --internal-ip       connect to the workers by their internal addresses
  --setup=FILE        a Bash script to run on every worker before each start, for example to mount the data
  --env=NAME=VALUE    an environment variable for training; may be repeated
  --max-restarts=N    default: 20
  --poll=SECONDS      the interval between status checks; default: 60
  --patience=SECONDS  the timeout when waiting for capacity, a repair or a connection; default: 7200
  --delete-after      delete the slice once the run has finished, or failed permanently
  --dry-run           print the gcloud commands, and run none
  --stop              make the run save a checkpoint and exit
  --delete            delete the slice
END
}

readonly MAX_CRASHES=3
readonly GRACE_POLLS=10 # After a worker fails, the others may run for this many polls, to detect it and save.

log_message() { echo "tpu_pod: $*" >&2; }
exit_with_error() { log_message "$*"; exit 1; }
exit_with_usage_error() { log_message "$* See --help."; exit 2; }

parse_arguments() {
    name='' zone='' type='' version='' setup='' spot='' dry_run='' delete_after='' action=train
    max_restarts=20 poll_interval=60 timeout=7200
    location_flags=() create_flags=() worker_flags=(--worker=all) environment=()
    while (($#)); do
        local flag=$1 value=${1#*=}
        shift
        case $flag in
            --name | --zone | --type | --project | --version | --create-flag | --setup | --env | --max-restarts | \
                --poll | --patience)
                (($#)) || exit_with_usage_error "$flag needs a value."
                set -- "$flag=$1" "${@:2}"
                ;;
            --name=*) name=$value ;;
            --zone=*) zone=$value ;;
            --type=*) type=$value ;;
            --project=*) location_flags+=("$flag") ;;
            --version=*) version=$value ;;
            --spot) spot=yes create_flags+=(--spot) ;;
            --create-flag=*) create_flags+=("$value") ;;
            --internal-ip) worker_flags+=(--internal-ip) ;;
            --setup=*) setup=$value ;;
            --env=[A-Za-z_]*=*) environment+=("$value") ;;
            --max-restarts=*) max_restarts=$value ;;
            --poll=*) poll_interval=$value ;;
            --patience=*) timeout=$value ;;
            --delete-after) delete_after=yes ;;
            --dry-run) dry_run=yes ;;
            --stop | --delete) action=${flag#--} ;;
            -h | --help) print_usage && exit ;;
            --) break ;;
            *) exit_with_usage_error "$flag is not an option. Training flags go after --." ;;
        esac
    done
    train_flags=("$@")
    [[ $name =~ ^[a-z][-a-z0-9]*$ && -n $zone ]] ||
        exit_with_usage_error "--name (a-z, 0-9 and -) and --zone are required."
    for value in "$max_restarts" "$poll_interval" "$timeout"; do
        [[ $value =~ ^(0|[1-9][0-9]{0,8})$ ]] ||
            exit_with_usage_error "--max-restarts, --poll and --patience must be non-negative integers, not $value."
    done
    [[ -z $setup || -f $setup ]] || exit_with_usage_error "--setup=$setup is not a file."
    location_flags+=("--zone=$zone")
    if [[ $action == train ]]; then
        check_train_flags "$@"
    elif (($#)); then
        exit_with_usage_error "--$action takes no training flags. To delete the slice after a run, pass --delete-after."
    fi
}

# The workdir must be shared: a worker's local disk is deleted with the slice, and other workers cannot read it.
check_train_flags() {
    local workdir='' config=''
    while (($#)); do
        case $1 in
            --workdir) workdir=${2-} ;;
            --workdir=*) workdir=${1#*=} ;;
            --config | --config=*) config=yes ;;
        esac
        shift
    done
    [[ -n $config ]] || exit_with_usage_error "Pass --config after --."
    [[ $workdir == gs://?* || $workdir == /?* ]] ||
        exit_with_usage_error "--workdir should be a gs:// path, or the absolute path of a disk that all workers share."
}

get_default_version() {
    case $type in
        v6e-*) echo v2-alpha-tpuv6e ;;
        v5p-*) echo v2-alpha-tpuv5 ;;
        v5litepod-*) echo v2-alpha-tpuv5-lite ;;
        *) echo tpu-ubuntu2204-base ;;
    esac
}

run_gcloud() {
    local command=(gcloud compute tpus tpu-vm "$@" "${location_flags[@]}" --quiet)
    if [[ -n $dry_run ]]; then
        printf '%q ' "${command[@]}" && echo
    else
        "${command[@]}" </dev/null
    fi
}

list_slices() { run_gcloud list '--format=value(name.basename(),state,acceleratorType.basename())'; }
create_slice() {
    run_gcloud create "$name" "--accelerator-type=$type" "--version=${version:-$(get_default_version)}" \
        ${create_flags[@]+"${create_flags[@]}"}
}
upload_job() {
    run_gcloud scp "$temp_directory/latentvla_job.tar.gz" "$temp_directory/tpu_worker.sh" "$name:" "${worker_flags[@]}"
}

# No user input passes through the remote shell. gcloud retries a command whose connection drops, so every command is
# idempotent. The workers print their state on stdout and the run's log on stderr.
run_on_workers() {
    local status=0
    run_gcloud ssh "$name" "${worker_flags[@]}" "--command=bash tpu_worker.sh $*" \
        --ssh-flag=-oConnectTimeout=30 --ssh-flag=-oServerAliveInterval=30 2>"$temp_directory/stderr" || status=$?
    grep -v -e '^SSH: Attempting to connect' -e '^Using ssh batch size' "$temp_directory/stderr" >&2 || true
    return $status
}

# Archives a snapshot of the code, so that later edits cannot change a run when it restarts. The command is stored in a
# file of NUL-terminated words, so no shell parses it.
pack_job() {
    local checkout
    checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    printf '%s\0' ${environment[@]+"${environment[@]}"} python launch/train.py --distributed "${train_flags[@]}" \
        >"$temp_directory/command"
    job=$(cksum <"$temp_directory/command" | tr -c '0-9' x)
    cp "${setup:-/dev/null}" "$temp_directory/setup.sh"
    cp "$checkout/launch/tpu_worker.sh" "$temp_directory"
    COPYFILE_DISABLE=1 tar -czf "$temp_directory/latentvla_job.tar.gz" --exclude=__pycache__ \
        -C "$temp_directory" command setup.sh -C "$checkout" pyproject.toml README.md latentvla_jax configs launch
}

print_commands() {
    echo "# Look for the slice. Create it if it is absent; after a preemption, delete it first."
    list_slices
    [[ -z $type ]] || create_slice
    echo "# Copy the code, then repeat each step's command until it reports the end."
    upload_job
    run_on_workers step "$job" ATTEMPT install
    run_on_workers step "$job" ATTEMPT train
    echo "# On every worker, the second step runs:"
    printf '%q ' python launch/train.py --distributed "${train_flags[@]}" && echo
    [[ -z $delete_after ]] || run_gcloud delete "$name"
}

begin_attempt() { attempt=$(date +%s)-$$-$restart_count phase=install grace_poll_count=0; }

restart_run() {
    ((++restart_count <= max_restarts)) || finish_run 1 "$1, and --max-restarts=$max_restarts is exhausted."
    log_message "$1. Restart $restart_count of at most $max_restarts resumes from the last checkpoint."
    begin_attempt
}

finish_run() {
    log_message "$2"
    if [[ -n $delete_after ]]; then
        run_gcloud delete "$name"
        billed_state=''
    fi
    exit "$1"
}

# Succeeds if the slice is ready. Otherwise creates, replaces or starts it, as its state requires.
ensure_slice_ready() {
    local listing state actual_type
    if ! listing=$(list_slices); then
        [[ -n $has_listed ]] || exit_with_error "gcloud cannot list the slices in $zone."
        return 1
    fi
    read -r state actual_type <<<"$(awk -v name="$name" '$1 == name { print $2, $3 }' <<<"$listing")"
    [[ -z $type || ${actual_type:-$type} == "$type" ]] ||
        exit_with_error "$name is a $actual_type, not a $type. Choose another --name."
    has_listed=yes billed_state=$state
    [[ $state != READY ]] || return 0
    case $state in
        '' | PREEMPTED | TERMINATED) replace_slice "$state" ;;
        STOPPED)
            [[ -z $attempt ]] || exit_with_error "$name was stopped. The same command starts it and resumes."
            run_gcloud start "$name"
            ;;
        *) log_message "$name is ${state}." && return 1 ;;
    esac
}

replace_slice() {
    [[ -n $type ]] || exit_with_error "$name is ${1:-not in $zone}. Pass --type to create it."
    if [[ -n $uploaded ]]; then
        [[ -n $1 || -n $spot ]] || exit_with_error "$name was deleted. The same command creates it again and resumes."
        uploaded=''
        restart_run "$name is ${1:-deleted}"
        last_contact_time=$SECONDS
    fi
    [[ -z $1 ]] || run_gcloud delete "$name" || return 1
    log_message "Creating $name."
    billed_state=CREATING
    create_slice 2>&1 | tee "$temp_directory/stderr" >&2 && return
    billed_state=''
    # The first creation may have failed because of an invalid flag, so it is retried only after a capacity error.
    [[ -n $attempt || -n $1 ]] || grep -qiE 'capacity|stockout' "$temp_directory/stderr" ||
        exit_with_error "gcloud cannot create $name."
    return 1
}

# Attaches to the run that an earlier invocation started, if it has the same command. Otherwise begins an attempt.
attach_or_begin_attempt() {
    local running other_job
    running=$(run_on_workers running) || return 1
    read -r _ other_job attempt phase <<<"$(grep '^running ' <<<"$running" | head -1)"
    if [[ -z $other_job ]]; then
        begin_attempt
    elif [[ $other_job == "$job" ]]; then
        log_message "This command is already running on $name, with the code that it started with. Monitoring it."
    else
        attempt=''
        exit_with_error "$name is running another command. Wait for it, or pass --stop."
    fi
}

has_report() { grep -qE "^state ($1)$" <<<"$reports"; }

# Acts on the workers' reports: running, busy, stopped, lost, or an exit status.
handle_reports() {
    ! has_report stopped || exit_with_error "The run was stopped. The same command resumes it."
    ! has_report busy || exit_with_error "$name is running another command. Wait for it, or pass --stop."
    if has_report running; then
        if has_report 'lost|[1-9][0-9]*' && ((++grace_poll_count >= GRACE_POLLS)); then
            run_on_workers kill || true
        fi
    elif has_report 'lost|143'; then
        restart_run "The run was interrupted"
    elif ! has_report '[1-9][0-9]*'; then
        [[ $phase == install ]] || finish_run 0 "The run has finished."
        phase=train
    elif [[ $phase == train ]] && has_report '1|2'; then
        finish_run 1 "Training failed, for the reason above. Complete logs are in ~/latentvla/steps on the workers."
    else
        ((++crash_count < MAX_CRASHES)) ||
            finish_run 1 "The $phase step failed. The run has failed $MAX_CRASHES times. See above."
        restart_run "The $phase step failed"
    fi
}

poll_workers() {
    ensure_slice_ready || return 1
    [[ -n $uploaded && -z $unreachable ]] || upload_job >&2 || return 1
    uploaded=yes unreachable=yes # An unreachable worker may have lost its disk, so a failure repeats the upload.
    [[ -n $attempt ]] || attach_or_begin_attempt || return 1
    reports=$(run_on_workers step "$job" "$attempt" "$phase") && has_report '.+' || return 1
    unreachable=''
}

supervise_run() {
    attempt='' has_listed='' uploaded='' unreachable=''
    restart_count=0 crash_count=0 grace_poll_count=0 last_contact_time=$SECONDS
    while true; do
        if poll_workers; then
            last_contact_time=$SECONDS
            handle_reports
        elif ((SECONDS - last_contact_time >= timeout)); then
            exit_with_error "$name has been unreachable for --patience=$timeout seconds. Run the same command to retry."
        fi
        sleep "$poll_interval"
    done
}

# shellcheck disable=SC2329  # A trap calls it.
clean_up() {
    rm -rf "$temp_directory"
    [[ -z $billed_state ]] ||
        log_message "$name is billed until it is deleted: $0 --name=$name ${location_flags[*]} --delete"
}

main() {
    parse_arguments "$@"
    [[ -n $dry_run ]] || command -v gcloud >/dev/null ||
        exit_with_error "gcloud is not installed: https://cloud.google.com/sdk"
    temp_directory=$(mktemp -d) billed_state=''
    trap clean_up EXIT
    trap 'log_message "Training continues. The same command monitors it again, and --stop ends it."; exit 130' INT TERM
    case $action in
        stop) run_on_workers stop ;;
        delete) run_gcloud delete "$name" ;;
        train)
            pack_job
            if [[ -n $dry_run ]]; then print_commands; else supervise_run; fi
            ;;
    esac
}

# One line, so that Bash reads nothing more from this file, which may be edited during the run.
main "$@"; exit
