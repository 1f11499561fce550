"""`llama.py FOLDER SERVERS JOB`: llama.cpp as built in that folder, over so many RPC servers, or none for local.

The job is JSON. It has the `tokens` that tgd made after a `prompt`, to be decoded `turn` at a time, and a `long` prompt
with its `answer`. llama.cpp is fed tgd's tokens, and has to find each the likeliest, but for its 16-bit rounding.
"""

import ctypes
import json
import os
import sys

import numpy as np
from servers import start_server
from turns import take_turns

FIRST_PORT, LOGIT_ERROR = 50052, 0.25

folder, servers, job = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
programs, threads = f"{folder}/build/bin", len(os.sched_getaffinity(0))
os.environ["LLAMA_CPP_LIB_PATH"] = programs
import llama_cpp as llama  # noqa: E402 (it loads the libraries)

llama.set_verbose(False)
ggml = ctypes.CDLL(f"{programs}/libggml.so")
ggml.ggml_backend_rpc_add_server.restype = ctypes.c_void_p
for port in range(FIRST_PORT, FIRST_PORT + servers):
    start_server([f"{programs}/ggml-rpc-server", "--port", str(port), "--threads", str(threads)], port)
    ggml.ggml_backend_register(ctypes.c_void_p(ggml.ggml_backend_rpc_add_server(f"127.0.0.1:{port}".encode())))
model = llama.llama_model_load_from_file(f"{folder}/model.gguf".encode(), llama.llama_model_default_params())
vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
options = llama.llama_context_default_params()
options.n_threads = options.n_threads_batch = threads
decoding, prefilling = (llama.llama_init_from_model(model, options) for _ in range(2))


def feed(context: int, tokens: list[int], expected: int) -> None:
    array = (llama.llama_token * len(tokens))(*tokens)
    status = llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens)))
    logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,))
    assert status == 0 and logits[expected] >= logits.max() - LOGIT_ERROR


def decode() -> None:
    for _ in range(job["turn"]):
        feed(decoding, [job["tokens"].pop(0)], job["tokens"][0])


def prefill() -> None:
    llama.llama_memory_clear(llama.llama_get_memory(prefilling), False)
    feed(prefilling, job["long"], job["answer"])


feed(decoding, job["prompt"], job["tokens"][0])
take_turns({"decode": decode, "prefill": prefill})
