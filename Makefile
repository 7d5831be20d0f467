PYTHON ?= python3
# For build_horovod, such as --no-nccl.
BUILD_FLAGS ?=

BIN := $(CURDIR)/.venv/bin
GPUS := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU')
EXTRAS ?= $(if $(filter 0,$(GPUS)),test,test,cuda)
# Most of a test's time is one thread tracing a graph. A file's tests share their launches.
PYTEST := "$(BIN)/python" -m pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 10 $(ONLY)
export PATH := $(BIN):$(PATH)

.PHONY: install demo test test-lengthy test-gpu test-cluster lint
install: .venv/.installed

.venv/.installed: setup.py $(wildcard hvd_detect/horovod_build/*.c* hvd_detect/horovod_build/*_patches.py)
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	@echo "Installing TensorFlow and the rest into .venv ..."
	"$(BIN)/python" -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]"
	"$(BIN)/python" -m hvd_detect.build_horovod $(BUILD_FLAGS)
	touch $@

# Gloo works whatever MPI the machine has. Two ranks cannot share one GPU, so they leave it alone.
demo: install
	$(if $(filter 1,$(GPUS)),CUDA_VISIBLE_DEVICES=) TF_CPP_MIN_LOG_LEVEL=3 \
	"$(BIN)/horovodrun" --gloo -np 2 "$(BIN)/python" -m hvd_detect.train --output runs/demo

# ONLY=... goes to pytest, here and below.
test: install
	$(PYTEST) -m "not lengthy and not gpu"

# Each feature on several ranks, XLA, the largest backbones, old jobs and the exports.
test-lengthy: install
	$(PYTEST) -m lengthy

# The GPU path, on a stand-in for CUDA. The first run builds Horovod with NCCL, for these tests alone.
test-gpu: install
	"$(BIN)/python" -m tests.gpu.stand_in >/dev/null
	$(PYTEST) --dist loadgroup tests/gpu

# As root, with the packages that .ci/run installs.
test-cluster: install
	"$(BIN)/python" -m pytest tests/cluster --durations 10 $(ONLY)

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/lint-imports" --no-cache --no-logo
	"$(BIN)/mypy"
