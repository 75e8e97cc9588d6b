#!/usr/bin/env bash
# Builds Horovod against the TensorFlow of the given Python, with NCCL and MPI where they are found.
# Usage: scripts/install_horovod.sh PYTHON
set -euo pipefail
python=$1
version=0.28.1

export HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITH_GLOO=1
features=gloo
if command -v mpicxx >/dev/null; then
  export HOROVOD_WITH_MPI=1
  features+=-mpi
else
  export HOROVOD_WITHOUT_MPI=1
fi
if command -v nvcc >/dev/null && [[ -f /usr/include/nccl.h || -f ${HOROVOD_NCCL_HOME:-/usr/local/cuda}/include/nccl.h ]]; then
  export HOROVOD_GPU_OPERATIONS=NCCL
  features+=-nccl
fi

# pip's own cache would hand back a wheel that was built for another TensorFlow.
stack=$("$python" -c 'import sys, sysconfig, importlib.metadata as m
print(sys.implementation.cache_tag, sysconfig.get_platform(), "tf" + m.version("tensorflow"), sep="-")')
wheels=${XDG_CACHE_HOME:-$HOME/.cache}/squad_job/horovod-$version-$stack-$features

if ! compgen -G "$wheels/horovod-*.whl" >/dev/null; then
  if ! command -v c++ >/dev/null || ! command -v make >/dev/null; then
    echo "Horovod needs a C++ compiler and make. On Debian or Ubuntu: apt-get install build-essential" >&2
    exit 1
  fi
  echo "Building Horovod $version ($features). This takes about five minutes, once." >&2
  # CMake 4 refuses the Gloo that Horovod bundles, and Horovod's setup.py needs pkg_resources.
  "$python" -m pip install --quiet 'cmake<4' 'setuptools<80' wheel
  PATH=$(dirname "$(realpath --no-symlinks "$python")"):$PATH MAKEFLAGS=-j$(getconf _NPROCESSORS_ONLN) \
    "$python" -m pip wheel --quiet --no-cache-dir --no-build-isolation --no-deps --wheel-dir "$wheels" "horovod==$version"
fi
"$python" -m pip install --quiet --force-reinstall --no-deps "$wheels"/horovod-*.whl
"$python" -m pip install --quiet "$wheels"/horovod-*.whl
