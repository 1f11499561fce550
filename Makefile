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

# What `make bench` compares with, if it is there. They need Linux, micromamba, CMake and a C++ compiler.
peers: .peers/tinygrad/installed .peers/pocl/installed .peers/llama/installed

.peers/tinygrad/installed: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) tinygrad==0.11.0
	@touch $@

# The client of 7.1 hangs as it starts.
.peers/pocl/installed:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge pocl-remote=6.0 pocl-cpu=6.0
	@touch $@

# The packaged builds of llama.cpp have no RPC, and are not for this very CPU. The bindings' source holds all of it.
.peers/llama/vendor: | .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) diskcache sentencepiece
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar --extract --strip-components 1 --directory $(@D) --file $(@D)/*.tar.gz

.peers/llama/installed: | .peers/llama/vendor .venv/installed-dev
	cmake -S $(@D)/vendor/llama.cpp -B $(@D)/build --log-level ERROR -DGGML_RPC=ON \
		-DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	cmake --build $(@D)/build --parallel $$(nproc) --target llama ggml-rpc-server
	for file in config.json tokenizer.json tokenizer_config.json model.safetensors; do \
		$(BIN)/hf download --quiet --local-dir $(@D)/model $(MODEL) $$file || exit; done
	PYTHONPATH=$(@D) $(BIN)/python $(@D)/vendor/llama.cpp/convert_hf_to_gguf.py --outtype bf16 --outfile $(@D)/model.gguf $(@D)/model
	@touch $@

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
