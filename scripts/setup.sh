#!/usr/bin/env bash
# Builds one of the environments that `make` uses.
# Usage: scripts/setup.sh VENV job|gpu-job|tests|reference|gpu-reference
set -euo pipefail
venv=$1 purpose=$2 scripts=$(dirname "$0")
installed=(python3 python3.{11,10,12,13} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python)

# Prints the first of the candidates that is from 3.OLDEST to 3.NEWEST. An environment that exists keeps its own.
find_python() {
  local oldest=$1 newest=$2 candidates=("${@:3}")
  [[ ! -x $venv/bin/python ]] || candidates=("$venv/bin/python")
  for candidate in "${candidates[@]}"; do
    if "$candidate" -c "import sys; sys.exit(not (3, $oldest) <= sys.version_info[:2] <= (3, $newest))" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  local but="but none was found"
  ((${#candidates[@]} > 1)) || but="but ${candidates[0]} is not one"
  echo "This needs a Python from 3.$oldest to 3.$newest, $but. Remove $venv, and run make with PYTHON=/path/to/python" >&2
  return 1
}

if [[ $purpose == *reference ]]; then
  # Its TensorFlow is older than the job's, so the Python that was chosen for the job may not do.
  python=$(find_python 10 11 ${PYTHON:+"$PYTHON"} "${installed[@]}")
  [[ -x $venv/bin/python ]] || "$python" -m venv "$venv"
  [[ $purpose == reference ]] || cuda='[and-cuda]'
  exec "$venv/bin/python" -m pip install --quiet --constraint "$scripts/../requirements/reference.txt" \
    "tensorflow${cuda:-}" tensorflow-addons transformers chardet pooch sentencepiece
fi

[[ $purpose == tests ]] && oldest=11 || oldest=10 # for import-linter and JAX
[[ -z ${PYTHON:-} ]] || installed=("$PYTHON")
python=$(find_python $oldest 13 "${installed[@]}")
[[ $purpose != job ]] || exec "$scripts/install.sh" "$python" "$venv" --editable .
[[ $purpose != gpu-job ]] || exec "$scripts/install.sh" "$python" "$venv" --editable '.[gpu]'
"$scripts/install.sh" "$python" "$venv" --editable '.[dev,all]'
# The tests load our exports with transformers 5 too. It has no TensorFlow, so it lives apart.
"$venv/bin/python" -m pip install --quiet --upgrade --no-warn-conflicts --target "$venv/transformers5" \
  --requirement "$scripts/../requirements/transformers5.txt"
# The S3 tests start a real SeaweedFS, and skip without one.
if [[ ! -x $venv/seaweedfs/bin/weed ]] && ! command -v weed >/dev/null && command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$(realpath "$venv")/seaweedfs" --channel conda-forge seaweedfs=4.18 ||
    echo "Could not install SeaweedFS, so the S3 tests will skip." >&2
fi
