#!/usr/bin/env bash
# The default recipe on two nodes of four GPUs, in turns of an hour. Add --dry_run to see the script.
#
# Run it in a folder that the nodes share. If they have no internet, first run:  squad-job prepare
set -euo pipefail
exec "${PYTHON:-python}" -m squad_job submit slurm --nodes 2 --gpus_per_node 4 --cpus_per_rank 4 --time 01:00:00 "$@"
