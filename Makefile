VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
RUNNABLE := $(VENV)/.runnable
JAX := .venv-jax
RECIPE := setup.cfg scripts/setup.sh scripts/install.sh squad_job/install_horovod.sh
# Most of a test's time goes on tracing, which uses one core.
QUICK := -m 'not slow' --numprocesses auto --maxprocesses 4 --dist loadfile
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo lint test test-slow test-current bench bench-gpu-model

setup: $(READY)

$(READY): $(RECIPE)
	scripts/setup.sh $(VENV) tests $(OLDEST_PYTHON)
	touch $@ $(RUNNABLE)

# Without the gigabytes that only the tests need.
$(RUNNABLE): $(RECIPE)
	scripts/setup.sh $(VENV) job
	touch $@

# Two ranks cannot share one GPU, so a machine with fewer than two runs the demo on its CPU.
demo: $(RUNNABLE)
	[ "$$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" -ge 2 ] || export CUDA_VISIBLE_DEVICES=; \
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/horovodrun --gloo -np 2 $(BIN)/python -m squad_job.demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest $(QUICK)

test-slow: $(READY) $(JAX)/.with-torch
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadgroup

# The same suite on Python 3.12 or later, which gets the current TensorFlow.
test-current:
	$(MAKE) setup VENV=.venv-current OLDEST_PYTHON=12
	.venv-current/bin/pytest $(QUICK)

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(FLAGS)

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
	$(JAX)/bin/python -m benchmarks.gpu_step.roofline build/bert-base build/albert
