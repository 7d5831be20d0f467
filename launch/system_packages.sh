#!/usr/bin/env bash
# What a Debian or Ubuntu host needs before `make install`, to train across hosts. Run it as root.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -y -qq --no-install-recommends g++ make python3-dev python3-venv \
    libopenmpi-dev openmpi-bin openssh-client openssh-server procps
mkdir -p /run/sshd
