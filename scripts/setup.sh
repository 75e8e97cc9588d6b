#!/usr/bin/env bash
# Builds the development environment. Python 3.10 and 3.11 get TensorFlow 2.15, and later ones the current TensorFlow.
# Usage: scripts/setup.sh VENV job|gpu-job|tests [OLDEST_MINOR_VERSION]
set -euo pipefail
venv=$1 purpose=$2 oldest=${3:-10}

find_python() {
  for candidate in ${PYTHON:-python3 python3.11 python3.10 python3.12 python3.13 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python}; do
    if "$candidate" -c "import sys; sys.exit(not (3, $oldest) <= sys.version_info < (3, 14))" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "This needs a Python from 3.$oldest to 3.13. Install one, then run make again with PYTHON=/path/to/python" >&2
  return 1
}

has_recent_gpu() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep --quiet -E '^(9|[1-9][0-9])\.'
}

python=$venv/bin/python
# TensorFlow 2.15 has no native kernels for an H100 or later, so the current one is preferred there.
if [[ ! -x $python && $purpose == gpu-job ]] && has_recent_gpu; then
  python=$(oldest=12 find_python 2>/dev/null) || python=$(find_python)
fi
[[ -x $python ]] || python=$(find_python)
install=$(dirname "$0")/install.sh
[[ $purpose != job ]] || exec "$install" "$python" "$venv" --editable .
[[ $purpose != gpu-job ]] || exec "$install" "$python" "$venv" --editable '.[gpu,bench]'
"$install" "$python" "$venv" --editable '.[dev,all]'
# The tests load our exports with transformers 5 too. It has no TensorFlow, so it lives apart.
"$venv/bin/python" -m pip install --quiet --upgrade --no-warn-conflicts --target "$venv/transformers5" 'transformers>=5,<6'
# The S3 tests start a real SeaweedFS, and skip without one.
if [[ ! -x $venv/seaweedfs/bin/weed ]] && ! command -v weed >/dev/null && command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$(realpath "$venv")/seaweedfs" --channel conda-forge seaweedfs ||
    echo "Could not install SeaweedFS, so the S3 tests will skip." >&2
fi
