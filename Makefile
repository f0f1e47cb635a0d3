# Each target but gpu-check installs what it needs into a virtual environment, once.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# The dry run needs PyTorch's CUDA build, which takes 6 GB, in an environment of its own.
CUDA_VENV ?= .venv-cuda
CUDA_PYTHON := $(CUDA_VENV)/bin/python
CUDA_INSTALLED := $(CUDA_VENV)/.installed
CUDA_TORCH := torch==2.14.1
# So do the other frameworks, of which Megatron needs Python 3.12.
FRAMEWORKS_VENV ?= .venv-frameworks
FRAMEWORKS_PYTHON ?= python3.12
FRAMEWORKS := megatron-core==0.19.2 torchtitan==0.3.0 deepspeed==0.19.8 transformers==5.27.1

.PHONY: demo test lint gpu-check cuda-dry-run framework-check

demo: $(INSTALLED)
	$(BIN)/piper-tune examples/demo.toml --validate 3 --out piper-out/demo

# Tests start many processes, which would each compile the source where bytecode is not written.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q piper profiles sim tune experiments
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A GPU host often has its own torch and no network, so this installs nothing.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m experiments.gpu_check

# No GPU is needed or used: see docs/background/gpu.md.
cuda-dry-run: $(CUDA_INSTALLED)
	TRITON_INTERPRET=1 $(CUDA_PYTHON) -m pytest tests/triton_kernels
	$(CUDA_PYTHON) -m experiments.dry_run run $(CUDA_PYTHON) -m pytest tests/cuda

# No GPU is needed or used: see docs/reference/launches.md.
framework-check: $(INSTALLED) $(FRAMEWORKS_VENV)/.installed
	$(BIN)/python -m experiments.framework_check $(FRAMEWORKS_VENV)/bin/python

$(FRAMEWORKS_VENV)/.installed:
	test -x $(FRAMEWORKS_VENV)/bin/python || $(FRAMEWORKS_PYTHON) -m venv $(FRAMEWORKS_VENV)
	$(FRAMEWORKS_VENV)/bin/python -m pip install --no-cache-dir '$(CUDA_TORCH)' $(FRAMEWORKS)
	touch $@

$(CUDA_INSTALLED): pyproject.toml constraints.txt
	test -x $(CUDA_PYTHON) || $(PYTHON) -m venv $(CUDA_VENV)
	grep -v '^torch==' constraints.txt > $(CUDA_VENV)/constraints.txt
	$(CUDA_PYTHON) -m pip install --no-cache-dir --constraint $(CUDA_VENV)/constraints.txt \
		'$(CUDA_TORCH)' pytest-timeout --editable '.[hf]'
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[hf,dev]'
	touch $@
