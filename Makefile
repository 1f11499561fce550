# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
THROUGH_OPENCL := client/tensor client/test_custom_kernels.py client/test_profile.py client/test_raw.py \
	client/cluster/test_schedules.py compiler/test_cpu.py compiler/test_fuzz.py daemon/test_faults.py daemon/engine/test_fuzz.py \
	models/test_families.py models/test_quantized.py
CUDA_TESTS := $(shell cat tests/cuda/suite.txt)
# With no card, a stand-in for NVIDIA's driver runs the kernels on the CPU.
STAND_IN := $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),,$(CURDIR)/build/stand-in)
ON_CUDA := TGD_BACKEND=cuda $(if $(STAND_IN),LD_LIBRARY_PATH=$(STAND_IN) STAND_IN_SOURCES=$(STAND_IN)/sources PYTHONPATH=$(CURDIR)/tests)
# Tests and benchmarks start many processes, and each would compile all of tgd anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-docs test-opencl test-cuda gpu-check stand-in test-slow soak lint bench peers clean

run: .venv/installed
	$(BIN)/tgd generate $(MODEL) "The capital of France is" --local 2

test: .venv/installed-dev
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

# The manual's examples, with those that need several machines. `make test-slow` has the ones that download.
test-docs: .venv/installed-dev
	$(BIN)/pytest -q -m '' -k 'not download' tests/docs

# The tests of what reaches a driver, with OpenCL in the place of the CPU back end.
test-opencl: .venv/installed-dev
	TGD_BACKEND=opencl $(BIN)/pytest -q --numprocesses 2 --dist loadfile $(addprefix tests/,$(THROUGH_OPENCL))

# The same on the CUDA back end. What the stand-in has run is then built for the other generations of cards.
test-cuda: stand-in
	$(ON_CUDA) $(BIN)/pytest -q --numprocesses 2 --dist loadfile --device 0 $(addprefix tests/,$(CUDA_TESTS))
	$(if $(STAND_IN),$(ON_CUDA) $(BIN)/python -m support.building $(STAND_IN)/sources)

# With a card it installs nothing, since that machine may have no network, and needs the extra for its own driver.
gpu-check: $(if $(STAND_IN),stand-in)
	$(ON_CUDA) $(if $(STAND_IN)$(wildcard .venv/installed-dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(if $(STAND_IN),--toy)

stand-in: .venv/installed-dev
	$(if $(STAND_IN),rm -rf $(STAND_IN) && PYTHONPATH=tests $(BIN)/python -m support.stand_in $(STAND_IN))

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

soak: .venv/installed-dev
	cd tests && ../$(BIN)/python -m soak $(MINUTES)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ONLY)

include benchmarks/peers.mk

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
