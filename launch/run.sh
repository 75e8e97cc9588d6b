#!/usr/bin/env bash
# Runs the job with one rank on each GPU, lets the ranks save when it is told to stop, and exits with rank 0's code.
#
#   launch/run.sh [COMMAND] [flags]
#
#   RANKS          ranks on each host (default: its GPUs, or 1)
#   HOSTS          other hosts to reach by ssh, as a:8,b:8; or HOSTFILE, a file of them (default: this host alone)
#   GRACE_SECONDS  how long the ranks have to save before they are killed (default: 110)
#   PYTHON         the interpreter (default: python)
exec "${PYTHON:-python}" -m squad_job.platforms "$@"
