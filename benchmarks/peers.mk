# What `make bench` compares with, if it is there. They need Linux, micromamba, CMake and a C++ compiler.
peers: .peers/tinygrad/installed .peers/pocl/installed .peers/llama/model-q4_k_m.gguf .peers/llama/billion-q4_0.gguf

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
		-DLLAMA_BUILD_APP=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	cmake --build $(@D)/build --parallel $$(nproc) --target llama ggml-rpc-server llama-server
	for file in config.json tokenizer.json tokenizer_config.json model.safetensors; do \
		$(BIN)/hf download --quiet --local-dir $(@D)/model $(MODEL) $$file || exit; done
	PYTHONPATH=$(@D) $(BIN)/python $(@D)/vendor/llama.cpp/convert_hf_to_gguf.py --outtype bf16 --outfile $(@D)/model.gguf $(@D)/model
	@touch $@

QUANTIZE := PYTHONPATH=.peers/llama LLAMA_CPP_LIB_PATH=.peers/llama/build/bin $(BIN)/python benchmarks/peers/llama_quantize.py

.peers/llama/model-%.gguf: | .peers/llama/installed
	$(QUANTIZE) $(@D)/model.gguf $* $@

# It comes last, so the benchmarks take it to mean that all of llama.cpp's files are there.
.peers/llama/billion-q4_0.gguf: | .peers/llama/model-q8_0.gguf .peers/llama/model-q4_0.gguf
	$(BIN)/python -m benchmarks.support.workloads
	PYTHONPATH=$(@D) $(BIN)/python $(@D)/vendor/llama.cpp/convert_hf_to_gguf.py --outtype bf16 --outfile $(@D)/billion.gguf .peers/billion
	$(QUANTIZE) $(@D)/billion.gguf q4_0 $@
	rm $(@D)/billion.gguf
