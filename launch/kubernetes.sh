#!/usr/bin/env bash
# The default recipe on two nodes of four GPUs, through the MPI Operator. Add --dry_run to see the manifest.
set -euo pipefail
exec "${PYTHON:-python}" -m squad_job submit kubernetes \
  --image "${IMAGE:?the image}" --volume_claim "${CLAIM:?a ReadWriteMany PersistentVolumeClaim}" \
  --nodes 2 --gpus_per_node 4 "$@"
