#!/usr/bin/env bash
# Builds Horovod against the TensorFlow of the given Python, with NCCL and MPI where they are found.
# Usage: install_horovod.sh PYTHON
set -euo pipefail
python=$1
version=0.28.1

export HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1 HOROVOD_WITH_GLOO=1
features=gloo
if [[ ${HOROVOD_WITHOUT_MPI:-} != 1 ]] && command -v mpicxx >/dev/null; then
  export HOROVOD_WITH_MPI=1
  features+=-mpi
else
  export HOROVOD_WITHOUT_MPI=1
fi
if [[ ${HOROVOD_GPU_OPERATIONS:-} == NCCL ]] ||
  { command -v nvcc >/dev/null && [[ -f /usr/include/nccl.h || -f ${HOROVOD_NCCL_HOME:-/usr/local/cuda}/include/nccl.h ]]; }; then
  export HOROVOD_GPU_OPERATIONS=NCCL
  features+=-nccl
fi

# pip's own cache would hand back a wheel that was built for another TensorFlow.
stack=$("$python" -c 'import sys, sysconfig, importlib.metadata as m
print(sys.implementation.cache_tag, sysconfig.get_platform(), "tf" + m.version("tensorflow"), sep="-")')
wheels=${SQUAD_JOB_WHEELS:-${XDG_CACHE_HOME:-$HOME/.cache}/squad_job}/horovod-$version-$stack-$features-patch3

adapt_to_current_tensorflow() {
  # Horovod's XLA ops need headers that TensorFlow no longer ships. The job keeps its collectives outside XLA.
  : >"$1/horovod/tensorflow/xla_mpi_ops.cc"
  # TensorFlow has moved the header of its GPU streams, and dropped this function.
  sed -i -e 's|"tensorflow/compiler/xla/stream_executor/stream.h"|"xla/stream_executor/stream.h"|' \
    -e 's|^GpuStreamHandle AsGpuStreamValue(Stream\* stream);|template <class S> GpuStreamHandle AsGpuStreamValue(S* stream) { return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream); }|' \
    "$1/horovod/tensorflow/mpi_ops.cc"
  # Python 3.12 has no distutils.
  sed -i 's|from distutils.spawn import find_executable|from shutil import which as find_executable|' "$1/horovod/runner/js_run.py"
}

mend_elastic_mode() {
  # Where the ranks fail to meet, as when a new host never starts, all of them abort. This lets them try again.
  sed -i -e '/^    global_gloo_context.Initialize(ParseGlooIface());/c\
    try {\
      global_gloo_context.Initialize(ParseGlooIface());\
    } catch (const std::exception\& ex) {\
      LOG(ERROR) << "The ranks could not meet: " << ex.what();\
      global_gloo_context.Finalize();\
      state.initialization_failed = true;\
      return;\
    }' -e 's|^    // Reset initialization flag|&\n    horovod_global.initialization_failed = false;|' "$1/horovod/common/operations.cc"
  # A rank whose host has been removed must not try again, and need not dump its core.
  sed -i 's|^      throw std::runtime_error(out.str());|      std::_Exit(143);|' "$1/horovod/common/gloo/gloo_context.cc"
  # The others go on only once a lost rank's ssh has ended, and a machine that vanishes closes no connection.
  sed -i 's|-o StrictHostKeyChecking=no|& -o ServerAliveInterval=10|' "$1/horovod/runner/util/remote.py"
  # A host that is listed while rank 0 is still starting would never be used.
  sed -i 's|^            addresses, secret_key, self._verbose)|&\n        self._notify_workers_host_changes(self._host_manager.current_hosts, HostUpdateResult.added)|' \
    "$1/horovod/runner/elastic/driver.py"
  # A failed host that comes back while the job waits for --min-np would be given ranks, but no processes.
  sed -i "s|^        host_assignments, host_assignments_list = self._get_host_assignments(current_hosts)|&\n        failed = {host for host, _ in self._worker_registry.get('FAILURE')}\n        active_slots = {slot for slot in active_slots if slot[0] not in failed}|" \
    "$1/horovod/runner/elastic/driver.py"
  # -np defaults to --min-np.
  sed -i -e "s|required=not lsf.LSFUtils.using_lsf()|& and not any(word.startswith('--min-n') for word in sys.argv)|" \
    -e 's|^    args.run_func = None|    args.num_proc = args.num_proc or args.min_num_proc\n&|' "$1/horovod/runner/launch.py"
}

if ! compgen -G "$wheels/horovod-*.whl" >/dev/null; then
  if ! command -v c++ >/dev/null || ! command -v make >/dev/null; then
    echo "Horovod needs a C++ compiler and make. On Debian or Ubuntu: apt-get install build-essential" >&2
    exit 1
  fi
  # Horovod's build would bury this cause in hundreds of lines.
  if ! failure=$("$python" -c 'import tensorflow' 2>&1); then
    echo "TensorFlow does not import (${failure##*$'\n'}). For the fix, run: $python -m squad_job doctor" >&2
    exit 1
  fi
  echo "Building Horovod $version ($features). This takes about five minutes, once." >&2
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  # CMake 4 refuses the Gloo that Horovod bundles, and Horovod's setup.py needs pkg_resources.
  "$python" -m pip install --quiet 'cmake<4' 'setuptools<80' wheel packaging
  PATH=$(dirname "$(realpath --no-symlinks "$python")"):$PATH
  "$python" -m pip download --quiet --no-cache-dir --no-build-isolation --no-deps --no-binary horovod --dest "$work" "horovod==$version"
  tar -xzf "$work"/horovod-*.tar.gz -C "$work" --strip-components 1
  # Horovod forgets the chosen interface here. It then goes by the host's name, and crashes if that does not resolve.
  sed -i 's|^  assert(global_context.IsEnabled());|&\n  gloo_iface_ = global_context.gloo_iface_;|' "$work/horovod/common/gloo/gloo_context.cc"
  # Its CUDA code asks for C++11, in which nvcc cannot read GCC 14's headers.
  sed -i 's|set(CMAKE_CUDA_STANDARD 11)|set(CMAKE_CUDA_STANDARD 17)|' "$work/horovod/common/ops/cuda/CMakeLists.txt"
  # Its FlatBuffers assigns to a constant, which GCC 14 refuses.
  sed -i 's|const size_type count_;|size_type count_;|' "$work/third_party/flatbuffers/include/flatbuffers/stl_emulation.h"
  # horovodrun means to import TensorFlow in silence, but mutes only what Python prints.
  sed -i "s|^\( *\)sys.stderr = open(os.devnull, 'w')|&\n\1os.dup2(sys.stderr.fileno(), 2)|" "$work/horovod/common/util.py"
  mend_elastic_mode "$work"
  [[ $stack == *-tf2.15.* ]] || adapt_to_current_tensorflow "$work"
  # GCC 13 no longer includes these by the way.
  CXXFLAGS="${CXXFLAGS:-} -include cstdint -include stdexcept" MAKEFLAGS=-j$(getconf _NPROCESSORS_ONLN) \
    "$python" -m pip wheel --quiet --no-cache-dir --no-build-isolation --no-deps --wheel-dir "$wheels" "$work"
fi
"$python" -m pip install --quiet --force-reinstall --no-deps "$wheels"/horovod-*.whl
"$python" -m pip install --quiet "$wheels"/horovod-*.whl
