#!/usr/bin/env bash
# Runs a command beside a throwaway Slurm cluster: one node in the partitions "ci" and the hidden "other".
# It needs root, and lives in a network namespace that has only loopback.
set -euo pipefail

if [ -z "${VERIBENCH_TEST_CLUSTER:-}" ]; then
  VERIBENCH_TEST_CLUSTER=$(mktemp -d) exec unshare --net --uts "$0" "$@"
fi
home=$VERIBENCH_TEST_CLUSTER
export SLURM_CONF=$home/slurm.conf

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves nothing on a host whose only address is 127.0.0.1

printf '%s\n' ClusterName=test 'SlurmctldHost=localhost(127.0.0.1)' SlurmUser=root MailProg=/bin/true \
  CommunicationParameters=NoCtldInAddrAny,NoInAddrAny "AuthInfo=socket=$home/munge.socket" \
  "StateSaveLocation=$home" "SlurmdSpoolDir=$home" \
  "SlurmctldPidFile=$home/controller.pid" "SlurmdPidFile=$home/node.pid" \
  ProctrackType=proctrack/linuxproc SelectType=select/cons_tres SelectTypeParameters=CR_CPU ReturnToService=2 \
  SchedulerParameters=batch_sched_delay=0,sched_interval=1 \
  "NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(nproc) RealMemory=2000 Features=small" \
  'PartitionName=ci Nodes=ALL Default=YES' 'PartitionName=other Nodes=ALL Hidden=YES' >"$SLURM_CONF"

until_true() {
  for _ in {1..120}; do
    if eval "$1"; then return; fi
    sleep 0.5
  done
  echo "gave up waiting for: $1" >&2
  tail "$home"/*.log >&2
  return 1
}

daemons=()
start() {
  "$@" >"$home/$1.log" 2>&1 &
  daemons=("$!" "${daemons[@]}")
}

clean_up() {
  set +e
  timeout 10 scancel --me
  until_true '[ -z "$(timeout 5 squeue --all --noheader)" ]' # slurmd will not stop while a job is completing
  for pid in "${daemons[@]}"; do
    kill "$pid"
    wait "$pid"
  done
  rm -rf "$home"
}
trap clean_up EXIT

mungekey --create --keyfile "$home/munge.key"
start munged --foreground --force --origin 127.0.0.1 --socket "$home/munge.socket" \
  --key-file "$home/munge.key" --pid-file "$home/munge.pid" --seed-file "$home/munge.seed"
until_true '[ -S "$home/munge.socket" ]'
start slurmctld -D -c
start slurmd -D -N localhost
until_true 'sinfo --noheader --format %t 2>/dev/null | grep -qx idle'
if ! "$@"; then
  # A job waits for ever if Slurm has taken the node out of service, and only Slurm knows why it did.
  sinfo --all --list-reasons >&2
  squeue --all --long >&2
  tail -n 40 "$home"/slurm*.log >&2
  exit 1
fi
