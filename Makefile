# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# Tests and benchmarks start many processes, and each would compile all of tgd anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow soak lint bench peers device clean

run: .venv/installed
	$(BIN)/tgd generate $(MODEL) "The capital of France is" --local 2

test: .venv/installed-dev device
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

test-slow: .venv/installed-dev device
	$(BIN)/pytest -q -m slow

soak: .venv/installed-dev device
	cd tests && ../$(BIN)/python -m soak $(MINUTES)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev device
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

include benchmarks/peers.mk

# Fails, and says which package to install, if no OpenCL driver here can run a kernel on the CPU.
device: .venv/installed
	@$(BIN)/python -c 'import sys, tgd; sys.excepthook = lambda _, error, __: print(error); tgd.local().close()'

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	@touch $@

clean:
	rm -rf .venv .peers build dist *.egg-info
