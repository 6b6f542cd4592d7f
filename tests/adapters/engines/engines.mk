# `make test-engines`: the plug-ins against SGLang's and vLLM's real modules, on the CPU, and the
# transformers adapter against the newest release. The engines go into $(ENGINES), not into the
# venv, and without their dependencies, which would replace torch with a CUDA build.
ENGINES ?= build/engines

.PHONY: test-engines

test-engines: $(ENGINES)/.installed
	PYTHONPATH=$(ENGINES)/engines:$(ENGINES)/imports $(BIN)/python -m pytest tests/adapters/engines $(ARGS)
	PYTHONPATH=$(ENGINES)/transformers $(BIN)/python -m pytest tests/adapters/test_transformers*.py $(ARGS)

$(ENGINES)/.installed: tests/adapters/engines/engines.txt tests/adapters/engines/imports.txt | $(VENV)/.dev
	rm -rf $(ENGINES)/engines $(ENGINES)/imports $(ENGINES)/transformers
	$(PIP) --target $(ENGINES)/engines --no-deps -r tests/adapters/engines/engines.txt
	$(PIP) --target $(ENGINES)/imports -r tests/adapters/engines/imports.txt
	$(PIP) --target $(ENGINES)/transformers transformers==5.27.1
	touch $@
