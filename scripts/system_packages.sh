#!/usr/bin/env bash
# Installs what the job needs from Debian or Ubuntu. Run it as root.
# Usage: scripts/system_packages.sh run|build|test
set -euo pipefail

run=(ca-certificates python3 python3-venv openmpi-bin openssh-client openssh-server)
build=("${run[@]}" build-essential python3-dev libopenmpi-dev)
# For the hosts, Slurm, image and emulated processors of `make test-slow`, and for the test in a browser.
test=("${build[@]}" iproute2 slurmctld slurmd slurm-client munge buildah debootstrap chromium chromium-driver
  qemu-user g++-aarch64-linux-gnu)
declare -n packages=${1:?run, build or test}

apt-get update --quiet
DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "${packages[@]}"
