BIN := .venv/bin
SOURCE ?= examples/coffee.jpg

# The extra for this machine's GPU, if it has one. A Jetson also needs JetPack's own Python and packages.
# From 2.11 on, PyTorch's wheels require CUDA 13's bindings, and so does TensorRT-RTX.
FOR_test := ,rtx
ifneq ($(wildcard /etc/nv_tegra_release),)
PYTHON ?= /usr/bin/python3
GPU := ,jetson
FOR_test :=
PINS := 'torch<2.11; python_version == "3.10"'
VENV_FLAGS := --system-site-packages
else ifneq ($(shell nvidia-smi 2>/dev/null | grep 'CUDA Version: 12'),)
GPU := ,gpu-cu12
FOR_test :=
PINS := 'torch<2.11'
else ifneq ($(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),)
GPU := ,gpu
endif

# ONNX Runtime has wheels for Python 3.10 to 3.14.
SUITS = $(shell $(1) -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 15))' 2>/dev/null && echo $(1))
NO_PYTHON = detrt needs Python 3.10 to 3.14, since ONNX Runtime has no wheel for 3.15. Install python3.14, or give \
	make PYTHON=/path/to/python
PYTHON ?= $(or $(call SUITS,python3),$(call SUITS,python3.14),$(error $(NO_PYTHON)))

# The photo is drawn to a file; a camera or a video is shown in a window.
ifeq ($(origin SOURCE),file)
DEMO_OUTPUT := -o demo.jpg
else
DEMO_OUTPUT := --show
endif

.PHONY: demo test setup
demo: .venv/installed-export
	$(BIN)/detrt run detr-resnet-50 "$$SOURCE" $(DEMO_OUTPUT)
export SOURCE

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q detrt tests # or, with PYTHONDONTWRITEBYTECODE, each command compiles them again
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

setup: .venv/installed-test
	$(BIN)/python -m tests.doubles.bindings

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV_FLAGS) .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*$(FOR_$*)$(GPU)]" $(PINS)
	touch $@
