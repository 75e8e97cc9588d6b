#!/usr/bin/env bash
# Makes a base into the image that runs. It is one layer, so that the keys which sshd's package makes are in none.
set -euo pipefail
"$(dirname "$0")/system_packages.sh" run
rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/* "$(dirname "$0")"/{system_packages,finish}.sh

# A job's pods are new each time, so there is no known host to check. They log in with the job's own mounted key.
cat >/etc/ssh/ssh_config.d/squad_job.conf <<'CONFIG'
Port 2222
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
CONFIG

if id ubuntu &>/dev/null; then userdel --remove ubuntu; fi
# sshd refuses a locked account, so the password is one that nothing matches.
useradd --uid 1000 --create-home --shell /bin/bash --password '*' squad
install --directory --mode 1777 /work
