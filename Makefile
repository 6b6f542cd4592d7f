# Every target sets up what it needs in $(VENV). ARGS goes to the server or to pytest.
PYTHON ?= python3
VENV ?= .venv
TP ?= 4
DP ?= 2
WORKERS ?= 2
OLDEST_PYTHON ?= python3.10
OLDEST_VENV ?= .venv-oldest

BIN := $(VENV)/bin
# Never --quiet: torch takes minutes to install, and only pip's lines show that it is working.
# --no-compile shortens the wait: Python compiles the few modules that are imported, on first use.
PIP := $(BIN)/python -m pip install --no-compile
PYTEST := -m pytest -n $(WORKERS) --dist loadgroup
# The tests start a hundred Pythons, and without cached bytecode each would compile our source.
unexport PYTHONDONTWRITEBYTECODE
# The major version of torch's CUDA; empty for a CPU build.
CUDA = $(shell $(BIN)/python -W ignore -c "import torch; print((torch.version.cuda or '')[:2])")

# What setup.cfg requires, each at the lowest version that it allows.
OLDEST = $(shell sed -n '/^install_requires/,/^$$/s/>=/==/p' setup.cfg)
TEST_TOOLS := build hypothesis pytest pytest-timeout pytest-xdist 'setuptools>=70.1'

.PHONY: serve test test-oldest lint api bench

serve: $(VENV)/.runtime
	exec $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(TP) \
		-m dsa_runtime.serve --tp $(TP) --dp $(DP) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) $(ARGS)

test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/python $(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: $(VENV)/.dev
	$(BIN)/python docs/build_api.py build/api

bench: $(VENV)/.dev
	$(BIN)/python -m bench.topk $(ARGS)

# The pip that comes with an older Python takes twice as long to choose versions.
$(VENV)/.torch:
	@echo "Installing torch into $(VENV). This happens once, and may download several GB."
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=26'
	$(PIP) torch==2.13.0 numpy
	touch $@

$(VENV)/.runtime: $(VENV)/.torch setup.cfg
	$(PIP) --editable '.$(foreach major,$(CUDA),[cuda$(major)])'
	touch $@

# A CPU build of torch brings no NVRTC, which the tests use to compile the kernels.
# This includes all of .runtime, to spare a run of pip.
$(VENV)/.dev: $(VENV)/.torch setup.cfg
	$(PIP) --editable '.[dev,$(or $(addprefix cuda,$(CUDA)),compile)]'
	touch $(VENV)/.runtime $@

# No extra is installed, so the tests that need one skip.
$(OLDEST_VENV)/.installed: setup.cfg
	$(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install $(OLDEST) --editable . $(TEST_TOOLS)
	touch $@

include tests/adapters/engines/engines.mk
include tests/adapters/trainers/trainers.mk
