#!/usr/bin/env bash
# Trains on whichever hosts a file lists at the moment. With the environment active:
#
#   NIC=eth0 launch/elastic.sh HOSTFILE --config retinanet_r50_coco --data /data/coco --output /shared/run
#
# Edit HOSTFILE while the job runs to add or remove hosts. An executable HOSTFILE is run instead, as
# Horovod's discovery script. The other arguments go to hvd_detect.train.
#
#   NIC           the interface between the hosts; without it, the start needs two hosts
#   MIN_NP        the fewest ranks to go on with (1)
#   MAX_NP        the most ranks (no limit)
#   COOLDOWN      the shortest and longest time before a failed host is tried again ("30 600")
#   SSH_SECONDS   how long a host may be silent before it counts as lost (30)
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export HOSTFILE=${1:-} SSH_SECONDS=${SSH_SECONDS:-30}
discovery=$here/discover_hosts.sh
if [[ -f $HOSTFILE && -x $HOSTFILE ]]; then discovery=$(realpath "$HOSTFILE"); fi
"$discovery" >/dev/null
shift
read -ra cooldown <<<"${COOLDOWN:-30 600}"

# Horovod hands the script's path and the working folder to a shell unquoted.
PATH=$here/keepalive:$PATH TF_CPP_MIN_LOG_LEVEL=${TF_CPP_MIN_LOG_LEVEL:-3} exec horovodrun \
    -np "${MIN_NP:-1}" --min-np "${MIN_NP:-1}" --max-np "${MAX_NP:-100000}" \
    --host-discovery-script "'${discovery//\'/\'\\\'\'}'" \
    --blacklist-cooldown-range "${cooldown[@]}" ${NIC:+--network-interface "$NIC"} --disable-cache \
    env -C "$PWD" "$(command -v python)" -m hvd_detect.train "$@"
