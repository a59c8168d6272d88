# `make demo` and `make test` need only micromamba, mamba or conda. They build .conda/ first.
ENV := $(CURDIR)/.conda
PYTHON := "$(ENV)/bin/python"
CONDA ?= $(or $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool)))),$(MAMBA_EXE),$(CONDA_EXE))

# Left to itself, the solver may take a CPU build beside a GPU, or the slow generic one on x86.
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep -c -m1 GPU),1)
# Triton compiles each kernel's launcher, for which it needs a C compiler and cuda.h.
BUILD := "pytorch=*=cuda*" "detectron2=*=cuda*" gcc cuda-cudart-dev
WORKERS := 0  # The tests of a GPU's memory need it to themselves.
else ifeq ($(shell uname -sm),Linux x86_64)
BUILD := "pytorch=*=cpu_mkl*"
# The tests interpret and compile the kernels with the Triton that PyTorch 2.10 ships.
TRITON := "triton==3.6.*"
endif
# Conda's `create` reads no environment.yml, and its `env create` takes no further packages.
PACKAGES = $(shell sed -n '/^dependencies:/,$$s/^  - \(.*\)/"\1"/p' environment.yml)

.PHONY: demo test lint env
export PYTHONNOUSERSITE := 1

demo: env
	$(PYTHON) -m ilod demo

test: env
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --dist loadfile -n $(or $(WORKERS),2)

lint: env
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	"$(ENV)/bin/lint-imports" --no-cache

env: .conda/.ilod-installed

.conda/.ilod-created: environment.yml
	@test -n "$(CONDA)" || { \
	  echo "ilod needs micromamba, mamba or conda to install Detectron2, and found none."; \
	  echo "Install one, then run make again: https://github.com/conda-forge/miniforge"; \
	  exit 1; } >&2
	rm -rf "$(ENV)"
	"$(CONDA)" create --yes --quiet --prefix "$(ENV)" --override-channels -c conda-forge $(PACKAGES) $(BUILD)
	touch $@

.conda/.ilod-installed: .conda/.ilod-created setup.py
	$(PYTHON) -m pip install --quiet --editable ".[dev]" $(TRITON)
	touch $@
