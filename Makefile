GPUS := $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU | cut -d: -f1 | tr -d ' ')
COMMA := ,
VISIBLE_GPUS := $(or $(subst $(COMMA), ,$(CUDA_VISIBLE_DEVICES)),$(GPUS))
JOB := .venv
# PyTorch brings an NCCL that clashes with TensorFlow's, so on a GPU machine the tests and the peer live apart.
VENV := $(if $(GPUS),.venv-tests,$(JOB))
BIN := $(VENV)/bin
READY := $(VENV)/.ready
RUNNABLE := $(JOB)/$(if $(GPUS),.runnable-on-gpu,.runnable)
JAX := .venv-jax
REFERENCE := .venv-reference
# TensorFlow has GPU code only on x86.
SIMULATED_GPU := $(if $(filter x86_64,$(shell uname -m)),$(VENV)/simulated-gpu/run)
TRITON := $(VENV)/triton/.ready
RECIPE := setup.cfg requirements/job.txt scripts/setup.sh scripts/install.sh squad_job/install_horovod.sh \
	$(wildcard squad_job/horovod_patches/*)
# pip builds the CPU's kernels too. This builds them again if their source has changed. The job can run without them.
BUILD_KERNELS := -@$(JOB)/bin/python -m squad_job.model.kernels.cpu.build >/dev/null
# Most of a test's time goes on tracing, which uses one core.
QUICK := -m 'not slow' --numprocesses auto --maxprocesses 4 --dist loadfile
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo lint test test-slow test-nccl lock gpu-kernels bench bench-training bench-answering bench-gpu-model bench-simulated-gpu

setup: $(READY) $(if $(GPUS),$(RUNNABLE))
	$(BUILD_KERNELS)

$(READY): $(RECIPE) requirements/transformers5.txt
	scripts/setup.sh $(VENV) tests
	touch $@ $(VENV)/.runnable

# Without the gigabytes that only the tests need.
$(RUNNABLE): $(RECIPE)
	scripts/setup.sh $(JOB) $(if $(GPUS),gpu-job,job)
	touch $@

# Two ranks cannot share one GPU, so a machine with a single one starts one rank.
demo: $(RUNNABLE)
	$(BUILD_KERNELS)
	$(JOB)/bin/horovodrun --gloo -np $(if $(filter 1,$(words $(VISIBLE_GPUS))),1,2) $(JOB)/bin/python -m squad_job.demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

$(SIMULATED_GPU): $(READY) $(filter-out %.py %__pycache__,$(wildcard tests/simulated_gpu/* tests/simulated_gpu/cuda/*))
	tests/simulated_gpu/build.sh $(VENV)

# Triton lives apart, as PyTorch would import it, and its LLVM crashes a process that has loaded TensorFlow's.
$(TRITON): requirements/triton.txt | $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

gpu-kernels: $(TRITON)
	PYTHONPATH=$(<D) $(BIN)/python -m squad_job.model.kernels.gpu.fused.build

# The reference recipe needs TensorFlow Addons, which ended with TensorFlow 2.15 and Python 3.11.
$(REFERENCE)/.ready: requirements/reference.txt
	scripts/setup.sh $(REFERENCE) $(if $(GPUS),gpu-reference,reference)
	touch $@

test: setup lint $(SIMULATED_GPU) $(TRITON)
	$(BIN)/pytest $(QUICK)

test-slow: setup $(SIMULATED_GPU) $(TRITON) $(REFERENCE)/.ready $(JAX)/.with-torch
	TF_ENABLE_ONEDNN_OPTS=1 XLA_FLAGS= $(BIN)/pytest -m slow --numprocesses 2 --dist loadgroup

# Compiles Horovod against the real CUDA and NCCL. It needs no GPU.
test-nccl:
	scripts/build_with_nccl.sh build/nccl

# Writes requirements/*.txt again. FLAGS=--upgrade takes the newest versions that the bounds allow.
lock: $(READY)
	scripts/lock.sh $(FLAGS)

bench: bench-training bench-answering

bench-answering: setup
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks.answering $(FLAGS)

bench-training: setup $(REFERENCE)/.ready
	$(JOB)/bin/python -m benchmarks.speed $(if $(GPUS),--peer_python $(BIN)/python) $(FLAGS)

bench-simulated-gpu: $(SIMULATED_GPU)
	$(BIN)/python -m benchmarks.simulated_gpu $(FLAGS)

# JAX's CUDA plug-in compiles for a GPU without having one. It lives apart, as its check needs transformers 5.
$(JAX)/.ready: requirements/jax.txt | $(READY)
	$(BIN)/python -m venv $(JAX)
	$(JAX)/bin/pip install --quiet --constraint $< jax jax-cuda12-plugin jax-cuda12-pjrt nvidia-cuda-nvcc-cu12
	touch $@

$(JAX)/.with-torch: $(JAX)/.ready
	$(JAX)/bin/pip install --quiet --constraint requirements/jax.txt torch transformers
	touch $@

bench-gpu-model: $(READY) $(JAX)/.ready
	$(BIN)/python -m benchmarks.gpu_step --out build/bert-base --reference $(FLAGS)
	$(BIN)/python -m benchmarks.gpu_step --out build/unfused --unfused $(FLAGS)
	$(BIN)/python -m benchmarks.gpu_step --out build/albert --reference --model albert/albert-base-v2 --batch_size 6 --ranks 8 $(FLAGS)
	$(BIN)/python -m benchmarks.gpu_step --out build/modernbert --model answerdotai/ModernBERT-base $(FLAGS)
	$(BIN)/python -m benchmarks.gpu_step.random_deberta build/random-deberta
	$(BIN)/python -m benchmarks.gpu_step --out build/deberta --model build/random-deberta $(FLAGS)
	$(JAX)/bin/python -m benchmarks.gpu_step.roofline build/bert-base build/unfused build/albert build/modernbert build/deberta
