#!/usr/bin/env bash
# Builds the simulated GPU, and a Horovod with NCCL for it, in VENV/simulated-gpu.
# `VENV/simulated-gpu/run COMMAND...` then runs any command of that environment on it.
# Usage: tests/simulated_gpu/build.sh VENV
set -euo pipefail
venv=$(realpath "$1") here=$(dirname "$(realpath "$0")")
python=$venv/bin/python out=$venv/simulated-gpu
tensorflow=$("$python" -c 'import importlib.util as u; print(u.find_spec("tensorflow").submodule_search_locations[0])')
nccl_headers=$tensorflow/include/external/cuda_nccl/include cuda=$out/tools/nvidia/cu13
mkdir -p "$out"/{bin,lib}

"$python" -m pip install --quiet --no-deps --upgrade --target "$out/tools" --requirement "$here/requirements.txt"

# Any function that TensorFlow or CUDA's runtime names, and cuda/ does not define, succeeds and does nothing.
strings "$tensorflow"/libtensorflow_{framework,cc}.so.2 "$cuda/lib/libcudart.so.13" |
  grep -E '^(__cuda|cu|cuda|cublas|cublasLt|cudnn|cufft|cusolver|cusparse|nvml)[A-Z][A-Za-z0-9_]+$' | sort -u |
  sed 's/.*/__attribute__((weak)) int &() { return 0; }/' | cc -x c -c -fPIC -o "$out/defaults.o" -
c++ -std=c++17 -O2 -fPIC -shared -pthread -Wl,-Bsymbolic,-soname,libsimulated_gpu.so -o "$out/lib/libsimulated_gpu.so" \
  -isystem "$tensorflow/include/third_party/gpus/cuda/include" -isystem "$nccl_headers" -isystem "$cuda/include" \
  "$here"/cuda/*.cc "$out/defaults.o"
for name in cuda.so.1 cudart.so.12 cublas.so.12 cublasLt.so.12 cudnn.so.9 cufft.so.11 cusolver.so.11 cusparse.so.12 \
  nvidia-ml.so.1 nccl.so.2 nccl.so; do
  ln -sf libsimulated_gpu.so "$out/lib/lib$name"
done
cp "$here/nvidia-smi" "$out/bin"

# Horovod is built as a user builds it. It links "NCCL" before CUDA's runtime, and so takes both from the stand-in.
ln -sf libcudart.so.13 "$cuda/lib/libcudart.so"
ln -sfn lib "$cuda/lib64"
HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_NCCL_LINK=SHARED HOROVOD_NCCL_INCLUDE=$nccl_headers HOROVOD_NCCL_LIB=$out/lib \
  HOROVOD_CUDA_HOME=$cuda HOROVOD_BUILD_CUDA_CC_LIST=90 HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_NVTX=1 \
  SQUAD_JOB_WHEELS=${XDG_CACHE_HOME:-$HOME/.cache}/squad_job/simulated-gpu \
  bash "$here/../../squad_job/install_horovod.sh" "$python" --upgrade --target "$out/horovod"

cat >"$out/run" <<END
#!/usr/bin/env bash
export PATH="$out/bin:$venv/bin:$out/tools/nvidia/cuda_nvcc/bin:\$PATH" LD_LIBRARY_PATH="$out/lib"
export PYTHONPATH="$out/horovod\${PYTHONPATH:+:\$PYTHONPATH}"
export XLA_FLAGS="--xla_gpu_cuda_data_dir=$out/tools/nvidia/cuda_nvcc \${XLA_FLAGS:-}"
# No kernel computes anything here, so the fused ones could not pass their check.
export SQUAD_JOB_GPU_KERNELS=\${SQUAD_JOB_GPU_KERNELS-unchecked}
unset CUDA_VISIBLE_DEVICES
exec "\$@"
END
chmod +x "$out/run"
