PYTHON ?= python3
BIN := .venv/bin
INSTALL := python -m pip install --constraint constraints.txt --editable
# R lists the second tries, which tests/conftest.py gives to tests that need a quiet machine.
PYTEST := pytest -q -r fER
EVAL := XDG_DATA_HOME=$(CURDIR)/build/eval $(BIN)/stoker eval

.PHONY: bytecode run test test-long test-large test-thorough test-gpu eval lint bench schema

# Last on PATH, so that a job's `python` is the user's own wherever there is one.
run: .venv/.run
	@PATH="$$PATH:$(CURDIR)/$(BIN)" $(BIN)/stoker

# Tests start Stoker thousands of times, and some machines tell Python to keep no bytecode.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q advisor evals knowledge tools

test: .venv/.dev bytecode
	$(BIN)/$(PYTEST) -n 2 -m 'not (alone or long or gpu)'
	$(BIN)/$(PYTEST) -m 'alone and not long'

test-long: .venv/.dev bytecode
	$(BIN)/$(PYTEST) -n 2 -m 'long and not (alone or sleeps or thorough)'
	$(BIN)/$(PYTEST) -n 3 -m 'sleeps and not thorough'
	$(BIN)/$(PYTEST) -m 'long and alone and not thorough'

# DALI and TensorFlow take gigabytes, so they and their tests have an environment of their own.
test-large: .venv-large/.ready bytecode
	.venv-large/bin/$(PYTEST) -n 2 -m 'not (alone or gpu or thorough)' tests/large
	.venv-large/bin/$(PYTEST) -m 'alone and not thorough' tests/large

test-thorough: .venv/.dev .venv-large/.ready bytecode
	$(BIN)/$(PYTEST) -m thorough
	.venv-large/bin/$(PYTEST) -m thorough tests/large

# GPU machines bring their own CUDA build of torch, so this uses the Python at hand.
test-gpu: .links
	PYTHONPATH=$(CURDIR)/.links$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest -m gpu tests/gpu

# The quick part of the suites, with no model. The thresholds leave room for a noisy machine.
eval: .venv/.dev
	$(EVAL) retrieval --split tuning --threshold 0.97
	$(EVAL) advice --builtin --split tuning --threshold 0.93
	$(EVAL) diagnosis --quick --allow-skipped --threshold 0.75

lint: .venv/.dev .links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p stoker
	PYTHONPATH=.links $(BIN)/lint-imports

# TRACE names a PyTorch profiler trace; docs/benchmarks.md says which one its figures use.
bench: .venv/.dev .venv-peers/.ready
	PATH="$$PATH:$(CURDIR)/.venv-peers/bin" $(BIN)/python -m stoker.evals.benchmarks \
		--peer-python .venv-peers/bin/python $(if $(TRACE),--trace '$(TRACE)')

schema: .venv/.dev
	$(BIN)/python -c 'import json, msgspec, stoker.advisor.report.schema as s; print(json.dumps(msgspec.json.schema(s.Report), indent=1))' > docs/report.schema.json

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Stoker needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/$(INSTALL) '.[torch]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/$(INSTALL) '.[torch,all,dev]'
	@touch $@ .venv/.run

.venv-large/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-large
	.venv-large/bin/$(INSTALL) '.[torch,dali,tensorflow,datasets,opencv,test,test-loaders]'
	@touch $@

.venv-peers/.ready: constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install $$(grep -E '^(torch|lightning|pillow)==' constraints.txt) \
		traceml-ai==0.5.0 HolisticTraceAnalysis
	@touch $@

# mypy and import-linter cannot follow setuptools' package-dir mapping; these links spell it out.
.links:
	mkdir -p .links/stoker
	for name in advisor evals knowledge tools; do ln -s ../../$$name .links/stoker/$$name; done
