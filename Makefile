PYTHON ?= python3
BIN := .venv/bin
SOURCE ?= examples/coffee.jpg

# The extra for this machine's GPU, if it has one. A Jetson also needs JetPack's own Python packages.
# From 2.11 on, PyTorch's wheels require CUDA 13's bindings, and so does TensorRT-RTX.
FOR_test := ,rtx
ifneq ($(wildcard /etc/nv_tegra_release),)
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
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

setup: .venv/installed-test .venv/tensorrt-bindings

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV_FLAGS) .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*$(FOR_$*)$(GPU)]" $(PINS)
	touch $@

# Only the bindings, which the tests import over empty libraries. Tests skip a release with no wheel here.
BINDINGS = -$(BIN)/python -m pip install --quiet --no-deps --only-binary :all: --target $@
.venv/tensorrt-bindings: | $(BIN)/pip
	$(BINDINGS)/10.3 tensorrt-cu12-bindings==10.3.0
	$(BINDINGS)/10.16 tensorrt-cu13-bindings==10.16.1.11
	$(BINDINGS)/11.4 tensorrt-cu13-bindings==11.4.0.106
