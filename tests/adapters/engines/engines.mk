# The plug-ins against SGLang's and vLLM's real modules, on the CPU. The engines go into $(ENGINES),
# not into the venv, and without their dependencies, which would replace torch with a CUDA build.
ENGINES ?= build/engines
ENGINE_TESTS = tests/adapters/engines
NEWEST_ENGINES = $(ENGINES)/engines:$(ENGINES)/imports

.PHONY: test-newest-engines test-engines engine-changes

# What .ci/run runs: the newest release of each engine, without the tests that start more processes.
test-newest-engines: $(ENGINES)/.installed
	PYTHONPATH=$(NEWEST_ENGINES) $(BIN)/python -m pytest -n 2 --dist loadfile $(ENGINE_TESTS) \
		-k "not sync_modes and not ranks and not sglangs_group and not mxfp4" $(ARGS)

# All of those tests, Ray, the older releases, and the transformers adapter on the newest release.
test-engines: $(ENGINES)/.installed $(ENGINES)/.more
	PYTHONPATH=$(NEWEST_ENGINES):$(ENGINES)/extras $(BIN)/python -m pytest $(ENGINE_TESTS) $(ARGS)
	PYTHONPATH=$(ENGINES)/older:$(NEWEST_ENGINES):$(ENGINES)/extras $(BIN)/python -m pytest $(ARGS) \
		$(ENGINE_TESTS)/vllm $(ENGINE_TESTS)/test_patch_tables.py $(ENGINE_TESTS)/test_ray.py \
		$(ENGINE_TESTS)/sglang/test_older_release.py $(ENGINE_TESTS)/sglang/test_topk.py \
		-k "not ours_matches_it"
	PYTHONPATH=$(ENGINES)/transformers $(BIN)/python -m pytest tests/adapters/test_transformers*.py $(ARGS)

# make engine-changes ENGINE=vllm OLD=0.35.0 NEW=0.36.0
engine-changes: $(ENGINES)/releases/$(ENGINE)-$(OLD) $(ENGINES)/releases/$(ENGINE)-$(NEW)
	$(BIN)/python -m tests.adapters.engines.release_changes $(ENGINE) $^

$(ENGINES)/releases/%: | $(VENV)/.dev
	$(PIP) --target $@ --no-deps $(subst -,==,$*)

$(ENGINES)/.installed: $(ENGINE_TESTS)/engines.txt $(ENGINE_TESTS)/imports.txt | $(VENV)/.dev
	rm -rf $(ENGINES)/engines $(ENGINES)/imports
	$(PIP) --target $(ENGINES)/engines --no-deps -r $(ENGINE_TESTS)/engines.txt
	$(PIP) --target $(ENGINES)/imports -r $(ENGINE_TESTS)/imports.txt
	touch $@

$(ENGINES)/.more: $(ENGINE_TESTS)/older-engines.txt | $(VENV)/.dev
	rm -rf $(ENGINES)/older $(ENGINES)/extras $(ENGINES)/transformers
	$(PIP) --target $(ENGINES)/older --no-deps -r $<
	$(PIP) --target $(ENGINES)/extras ray==2.61.0 ipython  # the older SGLang imports IPython
	$(PIP) --target $(ENGINES)/transformers transformers==5.27.1
	touch $@
