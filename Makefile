PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo lint test test-slow

demo: .venv/installed
	$(BIN)/w2v2-kernels transcribe w2v2_kernels/sample.flac

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 -m "not slow"

# The tests on real speech read the folder that W2V2_KERNELS_DATA names, and are skipped without it.
test-slow: .venv/installed-for-tests
	$(BIN)/pytest -m slow

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-for-tests: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --editable ".[test]"
	touch $@ .venv/installed
