#!/usr/bin/env bash
# Makes a virtual environment with the job and Horovod. `make setup` and the image both use it.
# Usage: scripts/install.sh PYTHON VENV PIP_ARGUMENTS...
set -euo pipefail
python=$1 venv=$2
shift 2

[[ -x $venv/bin/python ]] || "$python" -m venv "$venv"
echo "Installing packages into $venv" >&2
"$venv/bin/python" -m pip install --quiet "$@"
bash "$(dirname "$0")/../squad_job/install_horovod.sh" "$venv/bin/python"
