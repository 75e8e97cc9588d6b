#!/usr/bin/env bash
# Several hosts, by ssh with no password. Each needs this Python and this folder at the same paths, but no shared disk.
#
#   launch/hosts.sh gpu1,gpu2 [flags]
#
# SSH='ssh -p 2222 -i KEY' changes how they are reached. NCCL_*, FI_* and HF_* variables go with the ranks.
set -euo pipefail
HOSTS=${1:?Name the hosts, as in gpu1,gpu2} exec "$(dirname "$0")/run.sh" "${@:2}"
