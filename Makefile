PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda
MARKS ?= not slow

.PHONY: install demo test gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# Each demo gets a new folder, so an earlier result is never replaced.
demo: install
	out=run; n=1; while [ -e $$out ]; do n=$$((n + 1)); out=run-$$n; done; \
	$(BIN)/workbench bias --model openai-community/gpt2 --out $$out

# Many tests start a process, so the package is compiled once for all.
# Files run in name order. By default those with few tests run last, and these are the slowest.
test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/python -m compileall -q workbench
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$(MARKS)"

# Installs nothing, so it needs no network. It uses the PYTHON that you name, or else .venv if there is one.
gpu:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) benchmarks/gpu.py --device $(DEVICE)
