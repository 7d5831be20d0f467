#!/usr/bin/env bash
# Prints the hosts in the file $HOSTFILE as Horovod's discovery wants them, one "host:slots" a line.
# The file's lines are "host slots=4" or "host:4"; # starts a comment.
set -euo pipefail
if [[ ! -r ${HOSTFILE:-} || -d $HOSTFILE ]]; then
    echo "error: \"${HOSTFILE:-}\" is not a hostfile. The first argument names a file with a" \
        "line such as \"node1 slots=4\" for each host." >&2
    exit 2
fi

entry='^\s*(\w[[:alnum:]._-]*)(\s+slots\s*=|\s*:)\s*([1-9][0-9]*)(\s+max.slots=[0-9]+)?\s*$'
shopt -s nocasematch
number=0 hosts=
while IFS= read -r line || [[ -n $line ]]; do
    line=${line#$'\xef\xbb\xbf'} number=$((number + 1))
    if [[ ${line%%#*} =~ $entry ]]; then
        hosts+="${BASH_REMATCH[1]}:${BASH_REMATCH[3]}"$'\n'
    elif [[ ${line%%#*} =~ [^[:space:]] ]]; then
        echo "error: $HOSTFILE, line $number: write the host and its number of GPUs, as in" \
            "\"node1 slots=4\", and save the file as UTF-8." >&2
        exit 2
    fi
done <"$HOSTFILE"
printf %s "$hosts"
