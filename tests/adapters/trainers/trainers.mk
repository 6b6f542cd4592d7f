# `make test-trainers`: the Megatron adapter against Megatron-Core's real layers. It goes into
# $(TRAINERS), without its dependencies. The miles tests also need a checkout, as MILES=folder.
TRAINERS ?= build/trainers

.PHONY: test-trainers

test-trainers: $(TRAINERS)/.installed
	PYTHONPATH=$(TRAINERS)/megatron:$(MILES) $(BIN)/python -m pytest tests/adapters/trainers $(ARGS)

$(TRAINERS)/.installed: | $(VENV)/.dev
	$(PIP) --no-compile --target $(TRAINERS)/megatron --no-deps --python-version 3.12 \
		--only-binary :all: megatron-core==0.21.0
	$(PIP) --no-compile --target $(TRAINERS)/megatron --no-deps triton einops
	touch $@
