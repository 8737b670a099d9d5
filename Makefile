PYTHON ?= python3
BIN := .venv/bin
BUILT_FROM := pyproject.toml setup.py CMakeLists.txt $(shell find csrc python -type f)

.PHONY: demo lint test test-slow

demo: .venv/installed
	$(BIN)/w2v2-kernels transcribe w2v2_kernels/sample.flac

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc examples python tests -name "*.h" -o -name "*.cpp" -o -name "*.cu")

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

# The tests on real speech read the folder that W2V2_KERNELS_DATA names, and are skipped without it.
test-slow: .venv/installed-peers
	$(BIN)/pytest -n 2 --dist worksteal -m slow

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-for-tests: $(BUILT_FROM) | $(BIN)/pip
	$(BIN)/pip install --editable ".[test]"
	touch $@ .venv/installed

# pyctcdecode pins NumPy 1, and runs on NumPy 2.
.venv/installed-peers: pyproject.toml | .venv/installed-for-tests
	$(BIN)/pip install --editable ".[test-slow]" kenlm pygtrie
	$(BIN)/pip install --no-deps pyctcdecode==0.5.0
	touch $@
