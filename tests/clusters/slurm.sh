#!/bin/bash
# A throw-away SLURM cluster (nodes n1..n3) on this host. Needs root.
#   slurm.sh [up]     start; returns when all nodes are idle
#   slurm.sh run CMD  run CMD inside it (sbatch, srun, squeue, scancel, nccl-jobs, ps, bash)
#   slurm.sh down     stop everything, by the one pid in $DIR/pid
# SLURM's daemons, srun and torchrun's store bind 0.0.0.0 by default, so everything lives in private
# network (loopback only), PID, mount and UTS namespaces. It ends by itself after $LIFE seconds.
set -euo pipefail
DIR=${DIR:-$PWD/cluster} NODES=${NODES:-3} LIFE=${LIFE:-3600} KILLWAIT=${KILLWAIT:-30}
export DIR NODES LIFE KILLWAIT SLURM_CONF=$DIR/slurm.conf
alive() { [ -s "$DIR/pid" ] && grep -qsaF "slurm.sh" "/proc/$(cat "$DIR/pid")/cmdline"; }
case ${1:-up} in
up)
    alive && { echo "already up" >&2; exit 1; }
    mkdir -p "$DIR"; rm -rf "$DIR"/{state,spool,log,munge.key,pid}; mkdir -p "$DIR"/{state,spool,log}
    /usr/sbin/mungekey -c -k "$DIR/munge.key"
    { echo "127.0.0.1 localhost"; for n in login $(seq -f n%g "$NODES"); do echo "127.0.0.1 $n"; done; } >"$DIR/hosts"
    cat >"$SLURM_CONF" <<CONF
ClusterName=toy
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$DIR/munge.sock,cred_expire=5
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool/%n
SlurmctldPidFile=$DIR/state/slurmctld.pid
SlurmdPidFile=$DIR/spool/%n.pid
SlurmctldLogFile=$DIR/log/slurmctld.log
SlurmdLogFile=$DIR/log/%n.log
ProctrackType=proctrack/${PROCTRACK:-linuxproc}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
KillWait=$KILLWAIT
NodeName=n[1-$NODES] NodeAddr=127.0.0.1 Port=[17001-$((17000 + NODES))] CPUs=64 Gres=gpu:2
GresTypes=gpu
PartitionName=main Nodes=ALL Default=YES MaxTime=2-0 State=UP
CONF
    echo "Name=gpu File=/dev/null,/dev/zero" >"$DIR/gres.conf"  # stand-ins, for the variables
    self=$(realpath "$0")  # not in the next line, where it would be a child of $outer too
    setsid unshare --net --pid --uts --mount-proc --fork --kill-child bash "$self" init >"$DIR/log/init.log" 2>&1 </dev/null &
    outer=$!
    until pgrep -P $outer >"$DIR/pid"; do kill -0 $outer; sleep 0.1; done
    for _ in $(seq 20); do
        [ -S "$DIR/munge.sock" ] && [ "$(bash "$0" run timeout 2 sinfo -h -t idle -o %D 2>/dev/null)" = "$NODES" ] && { echo "up, pid $(cat "$DIR/pid")"; exit; }
        sleep 0.5
    done
    echo "not up: see $DIR/log" >&2; exit 1 ;;
init)  # PID 1 of the namespace: when it ends, the kernel ends everything in it
    # 127.0.0.2: with 127.0.0.1 alone, getaddrinfo(AI_ADDRCONFIG) fails and no daemon can bind
    ip link set lo up; ip addr add 127.0.0.2/8 dev lo; hostname login; mount --bind "$DIR/hosts" /etc/hosts
    /usr/sbin/munged --force --key-file "$DIR/munge.key" --socket "$DIR/munge.sock" --pid-file "$DIR/state/munged.pid" \
        --log-file "$DIR/log/munged.log" --seed-file "$DIR/state/munged.seed"
    /usr/sbin/slurmctld -i
    for n in $(seq -f n%g "$NODES"); do unshare --uts sh -c "hostname $n; exec /usr/sbin/slurmd -N $n"; done
    sleep "$LIFE" & wait $! ;;
run) alive || { echo "not up" >&2; exit 1; }; shift; exec nsenter -t "$(cat "$DIR/pid")" -n -p -m -u --wd="$PWD" "$@" ;;
down) if alive; then p=$(cat "$DIR/pid"); kill -KILL "$p"; while [ -d "/proc/$p" ]; do sleep 0.1; done; fi; rm -f "$DIR"/{pid,munge.sock} ;;
*) sed -n 2,7p "$0"; exit 2 ;;
esac
