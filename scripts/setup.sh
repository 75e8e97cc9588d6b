#!/usr/bin/env bash
# Builds the development environment. Usage: scripts/setup.sh VENV
set -euo pipefail
venv=$1

find_python() {
  for candidate in ${PYTHON:-python3 python3.11 python3.10}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 10), (3, 11)])' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "TensorFlow 2.15 needs Python 3.10 or 3.11. Install one, then run: make setup PYTHON=/path/to/python3.11" >&2
  return 1
}

if [[ ! -x $venv/bin/python ]]; then
  python=$(find_python)
  "$python" -m venv "$venv"
fi
echo "Installing packages into $venv" >&2
"$venv/bin/python" -m pip install --quiet --editable '.[dev,xlsx,parquet,s3,tfds]'
"$(dirname "$0")/install_horovod.sh" "$venv/bin/python"
# The tests load our exports with transformers 5 too. It has no TensorFlow, so it lives apart.
"$venv/bin/python" -m pip install --quiet --upgrade --no-warn-conflicts --target "$venv/transformers5" 'transformers>=5,<6'
# The S3 tests start a real SeaweedFS, and skip without one.
if [[ ! -x $venv/seaweedfs/bin/weed ]] && ! command -v weed >/dev/null && command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$(realpath "$venv")/seaweedfs" --channel conda-forge seaweedfs ||
    echo "Could not install SeaweedFS, so the S3 tests will skip." >&2
fi
