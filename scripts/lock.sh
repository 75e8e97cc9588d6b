#!/usr/bin/env bash
# Locks the versions of each environment that `make` builds, for every Python that it supports.
# Usage: scripts/lock.sh [UV_OPTIONS...]
set -euo pipefail
cd "$(dirname "$0")/.."
options=("$@")

# Usage: lock NAME OLDEST_PYTHON REQUIREMENTS...
lock() {
  printf '%s\n' "${@:3}" | uv pip compile - --quiet --universal --python-version "$2" --no-annotate \
    --no-emit-package squad-job --custom-compile-command 'make lock' --output-file "requirements/$1.txt" "${options[@]}"
}

# The last four are what install_horovod.sh adds.
lock job 3.10 '.[gpu,profile,dev,all]' 'cmake<4' 'setuptools<80' wheel psutil
lock transformers5 3.10 'transformers>=5,<6'
lock jax 3.11 jax{,-cuda12-plugin,-cuda12-pjrt}==0.10.2 nvidia-cuda-nvcc-cu12 torch==2.13.0 'transformers>=5,<6'
lock reference 3.10 'tensorflow[and-cuda]==2.15.1' tensorflow-addons==0.23.0 'transformers>=4.57.6,<4.58' chardet pooch sentencepiece
