# `make test-trainers`: the Megatron adapter against Megatron-Core's real layers. It goes into
# $(TRAINERS), without its dependencies. The miles tests also need a checkout, as MILES=folder.
# Then the transformers adapter on the oldest release, whose indexers take a dense mask. That needs
# an older huggingface_hub, which lacks the pytest plug-in that the venv's announces.
TRAINERS ?= build/trainers

.PHONY: test-trainers

test-trainers: $(TRAINERS)/.installed $(TRAINERS)/.transformers
	PYTHONPATH=$(TRAINERS)/megatron:$(MILES) $(BIN)/python -m pytest tests/adapters/trainers $(ARGS)
	PYTHONPATH=$(TRAINERS)/transformers $(BIN)/python -m pytest -p no:huggingface_hub \
		tests/adapters/test_transformers*.py $(ARGS)

$(TRAINERS)/.transformers: | $(VENV)/.dev
	$(PIP) --upgrade --target $(TRAINERS)/transformers transformers==5.17.0
	touch $@

$(TRAINERS)/.installed: | $(VENV)/.dev
	$(PIP) --target $(TRAINERS)/megatron --no-deps --python-version 3.12 \
		--only-binary :all: --ignore-requires-python megatron-core==0.21.0
	$(PIP) --target $(TRAINERS)/megatron --no-deps triton einops
	touch $@

# `make test-rollouts`: recording inside whole engines, which `make test-engines` installs.
.PHONY: test-rollouts

test-rollouts: $(ENGINES)/.installed $(TRAINERS)/.whole-engines
	PYTHONPATH=$(ENGINES)/engines:$(ENGINES)/imports:$(TRAINERS)/whole-engines \
		$(BIN)/python -m pytest tests/adapters/recording $(ARGS)

$(TRAINERS)/.whole-engines: tests/adapters/recording/imports.txt | $(VENV)/.dev
	$(PIP) --upgrade --target $(TRAINERS)/whole-engines -r $<
	touch $@
