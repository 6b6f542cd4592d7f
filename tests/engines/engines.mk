# `make test-engines`: the plug-ins against SGLang's and vLLM's real modules, on the CPU, and the
# transformers adapter against the newest release. The engines go into $(ENGINES), not into the
# venv, and without their dependencies, which would replace torch with a CUDA build.
ENGINES ?= build/engines

.PHONY: test-engines

test-engines: $(ENGINES)/.installed
	PYTHONPATH=$(ENGINES)/engines:$(ENGINES)/imports $(BIN)/python -m pytest tests/engines $(ARGS)
	PYTHONPATH=$(ENGINES)/transformers $(BIN)/python -m pytest tests/unit/test_transformers.py $(ARGS)

$(ENGINES)/.installed: tests/engines/engines.txt tests/engines/imports.txt | $(VENV)/.dev
	rm -rf $(ENGINES)/engines $(ENGINES)/imports $(ENGINES)/transformers
	$(PIP) --no-compile --target $(ENGINES)/engines --no-deps -r tests/engines/engines.txt
	$(PIP) --no-compile --target $(ENGINES)/imports -r tests/engines/imports.txt
	$(PIP) --no-compile --target $(ENGINES)/transformers transformers==5.27.1
	touch $@
