# Every target sets up what it needs in $(VENV). ARGS goes to the server or to pytest.
PYTHON ?= python3
VENV ?= .venv
TP ?= 4
DP ?= 2
WORKERS ?= 2

COMMA := ,
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
# The major version of torch's CUDA; empty for a CPU build.
CUDA = $(shell $(BIN)/python -W ignore -c "import torch; print((torch.version.cuda or '')[:2])")

.PHONY: serve test lint bench

serve: $(VENV)/.runtime
	exec $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(TP) \
		-m dsa_runtime.serve --tp $(TP) --dp $(DP) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m bench.topk $(ARGS)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0 numpy
	touch $@

$(VENV)/.runtime: $(VENV)/.torch setup.cfg
	$(PIP) --editable '.$(foreach major,$(CUDA),[cuda$(major)])'
	touch $@

# A CPU build of torch brings no NVRTC, which the tests use to compile the kernels.
$(VENV)/.dev: $(VENV)/.runtime
	$(PIP) --editable '.[dev$(if $(CUDA),,$(COMMA)compile)]'
	touch $@

include tests/adapters/engines/engines.mk
