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
RECIPE := setup.cfg scripts/setup.sh scripts/install.sh squad_job/install_horovod.sh
# Most of a test's time goes on tracing, which uses one core.
QUICK := -m 'not slow' --numprocesses auto --maxprocesses 4 --dist loadfile
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo lint test test-slow test-current test-nccl bench bench-training bench-answering bench-gpu-model

setup: $(READY) $(if $(GPUS),$(RUNNABLE))

$(READY): $(RECIPE)
	scripts/setup.sh $(VENV) tests $(OLDEST_PYTHON)
	touch $@ $(VENV)/.runnable

# Without the gigabytes that only the tests need.
$(RUNNABLE): $(RECIPE)
	scripts/setup.sh $(JOB) $(if $(GPUS),gpu-job,job)
	touch $@

# Two ranks cannot share one GPU, so a machine with a single one starts one rank.
demo: $(RUNNABLE)
	$(JOB)/bin/horovodrun --gloo -np $(if $(filter 1,$(words $(VISIBLE_GPUS))),1,2) $(JOB)/bin/python -m squad_job.demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test: setup lint
	$(BIN)/pytest $(QUICK)

test-slow: $(READY) $(JAX)/.with-torch
	TF_ENABLE_ONEDNN_OPTS=1 $(BIN)/pytest -m slow --numprocesses 2 --dist loadgroup

# The same suite on Python 3.12 or later, which gets the current TensorFlow.
test-current:
	$(MAKE) setup VENV=.venv-current OLDEST_PYTHON=12
	.venv-current/bin/pytest $(QUICK)

# Compiles Horovod with CUDA and NCCL against both TensorFlows. It needs no GPU.
test-nccl:
	scripts/build_with_nccl.sh build/nccl-2.15 2.15
	scripts/build_with_nccl.sh build/nccl-current current

bench: bench-training bench-answering

bench-answering: setup
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m benchmarks.answering $(FLAGS)

bench-training: setup
	$(JOB)/bin/python -m benchmarks.speed $(if $(GPUS),--peer_python $(BIN)/python) $(FLAGS)

# JAX needs a later numpy than TensorFlow 2.15 allows. Its CUDA plug-in compiles for a GPU without having one.
$(JAX)/.ready: | $(READY)
	$(BIN)/python -m venv $(JAX)
	$(JAX)/bin/pip install --quiet jax==0.10.2 jax-cuda12-plugin==0.10.2 jax-cuda12-pjrt==0.10.2 nvidia-cuda-nvcc-cu12
	touch $@

$(JAX)/.with-torch: $(JAX)/.ready
	$(JAX)/bin/pip install --quiet torch==2.13.0 'transformers>=5,<6'
	touch $@

bench-gpu-model: $(READY) $(JAX)/.ready
	$(BIN)/python -m benchmarks.gpu_step --out build/bert-base --reference $(FLAGS)
	$(BIN)/python -m benchmarks.gpu_step --out build/albert --reference --model albert/albert-base-v2 --batch_size 6 $(FLAGS)
	$(BIN)/python -m benchmarks.gpu_step --out build/modernbert --model answerdotai/ModernBERT-base $(FLAGS)
	$(BIN)/python -m benchmarks.gpu_step.random_deberta build/random-deberta
	$(BIN)/python -m benchmarks.gpu_step --out build/deberta --model build/random-deberta $(FLAGS)
	$(JAX)/bin/python -m benchmarks.gpu_step.roofline build/bert-base build/albert build/modernbert build/deberta
