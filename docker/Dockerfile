# From the root of the checkout:
#
#   docker build -f docker/Dockerfile -t squad-job .                             for GPUs
#   docker build -f docker/Dockerfile -t squad-job --target cpu .
#
# CUDA's libraries and cuDNN come from TensorFlow's own `and-cuda` extra. There is no EFA.
ARG EXTRAS=s3,parquet,xlsx,generative,serve,onnx,documents
ARG CPU_BASE=docker.io/library/ubuntu:24.04

# Before 12.6.3, the image for Ubuntu 24.04 has no NCCL, and XLA warns that its ptxas miscompiles.
FROM docker.io/nvidia/cuda:12.8.1-devel-ubuntu24.04 AS gpu-tools
FROM docker.io/nvidia/cuda:12.8.1-base-ubuntu24.04 AS gpu-base


FROM ${CPU_BASE} AS cpu-build
COPY scripts/system_packages.sh /tmp/
RUN /tmp/system_packages.sh build
COPY . /src
ARG EXTRAS
RUN /src/scripts/install.sh python3 /opt/venv --no-cache-dir "/src[${EXTRAS}]" \
 && /opt/venv/bin/pip uninstall --quiet --yes cmake

FROM ${CPU_BASE} AS cpu
COPY scripts/system_packages.sh docker/finish.sh /tmp/
RUN /tmp/finish.sh
COPY --from=cpu-build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /work
ENTRYPOINT ["python", "-m", "squad_job.platforms"]


FROM gpu-tools AS gpu-build
COPY scripts/system_packages.sh /tmp/
RUN /tmp/system_packages.sh build
COPY . /src
ARG EXTRAS
# Horovod links NCCL and the CUDA runtime statically. Asking for NCCL fails the build where that is not found.
RUN HOROVOD_GPU_OPERATIONS=NCCL /src/scripts/install.sh python3 /opt/venv --no-cache-dir "/src[gpu,${EXTRAS}]" \
 && /opt/venv/bin/pip uninstall --quiet --yes cmake

FROM gpu-base AS gpu
COPY scripts/system_packages.sh docker/finish.sh /tmp/
RUN /tmp/finish.sh
COPY --from=gpu-build /opt/venv /opt/venv
# XLA assembles its kernels with these while the job runs.
COPY --from=gpu-build /usr/local/cuda/bin/ptxas /usr/local/cuda/bin/nvlink /usr/local/cuda/bin/
COPY --from=gpu-build /usr/local/cuda/nvvm/libdevice /usr/local/cuda/nvvm/libdevice
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /work
ENTRYPOINT ["python", "-m", "squad_job.platforms"]
