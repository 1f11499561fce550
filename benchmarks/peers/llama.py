"""`llama.py FOLDER FILE SERVERS`: a GGUF file in llama.cpp as built there, over so many RPC servers or with none.

SERVERS may also list the addresses of servers that are running, with commas between them.

Each request is a line of JSON: whether to use `flash` attention, whether to `clear` the cache first, and `steps`, each
the tokens to feed and the token that tgd made of them. The answer has two numbers for each step: the seconds that
`llama_decode` and an argmax took, and how far tgd's token is below the best, in standard deviations of the logits.
A request with `text`, a list of tokens, is answered with the mean loss of each token given those before it.
"""

import ctypes
import functools
import json
import os
import sys
import time

import numpy as np
from servers import start_server

FIRST_PORT, POSITIONS = 50052, 2048

folder, file, servers = sys.argv[1], sys.argv[2], sys.argv[3]
programs, threads = f"{folder}/build/bin", len(os.sched_getaffinity(0))
os.environ["LLAMA_CPP_LIB_PATH"] = programs
import llama_cpp as llama  # noqa: E402 (it loads the libraries)

llama.set_verbose(False)
ggml = ctypes.CDLL(f"{programs}/libggml.so")
ggml.ggml_backend_rpc_add_server.restype = ggml.ggml_threadpool_new.restype = ctypes.c_void_p
addresses = [] if servers.isdecimal() else servers.split(",")
for port in range(FIRST_PORT, FIRST_PORT + (0 if addresses else int(servers))):
    start_server([f"{programs}/ggml-rpc-server", "--port", str(port), "--threads", str(threads)], port)
    addresses.append(f"127.0.0.1:{port}")
for address in addresses:
    ggml.ggml_backend_register(ctypes.c_void_p(ggml.ggml_backend_rpc_add_server(address.encode())))
loading = llama.llama_model_default_params()
loading.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a mapped file gets no huge pages
if not (model := llama.llama_model_load_from_file(file.encode(), loading)):
    sys.exit(f"llama.cpp cannot load {file}")
vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))


@functools.cache
def context_with(flash: bool) -> int:
    options = llama.llama_context_default_params()
    options.n_threads = options.n_threads_batch = threads
    options.n_ctx = min(POSITIONS, llama.llama_model_n_ctx_train(model))
    options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context = llama.llama_init_from_model(model, options)
    # Without a pool of threads to keep, it would make one for each token.
    pool_options = ctypes.create_string_buffer(4096)  # room for a ggml_threadpool_params
    ggml.ggml_threadpool_params_init(pool_options, threads)
    pool = ctypes.c_void_p(ggml.ggml_threadpool_new(pool_options))
    ctypes.CDLL(f"{programs}/libllama.so").llama_attach_threadpool(ctypes.c_void_p(context), pool, None)
    return context


def step(context: int, tokens: list[int], expected: int) -> tuple[float, float]:
    array = (llama.llama_token * len(tokens))(*tokens)
    batch = llama.llama_batch_get_one(array, len(tokens))
    start = time.perf_counter()
    if status := llama.llama_decode(context, batch):
        sys.exit(f"llama_decode gave {status}")
    address = llama.llama_get_logits_ith(context, -1)
    computed = time.perf_counter()
    logits = np.ctypeslib.as_array(address, (vocabulary,))
    wrapped = time.perf_counter()
    best = logits.argmax()
    seconds = computed - start + time.perf_counter() - wrapped
    return seconds, 0.0 if best == expected else float((logits[best] - logits[expected]) / logits.std())


def loss(context: int, text: list[int]) -> float:
    fed = text[:-1]
    array, are_wanted = (llama.llama_token * len(fed))(*fed), (ctypes.c_int8 * len(fed))(*[1] * len(fed))
    batch = llama.llama_batch_get_one(array, len(fed))
    batch.logits = are_wanted
    if status := llama.llama_decode(context, batch):
        sys.exit(f"llama_decode gave {status}")
    logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(fed), vocabulary))
    logits = logits - logits.max(1, keepdims=True)
    return float(np.mean(np.log(np.exp(logits).sum(1, np.float64)) - logits[np.arange(len(fed)), text[1:]]))


for request in map(json.loads, sys.stdin):
    context = context_with(request["flash"])
    if request["clear"]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
    if "text" in request:
        print(loss(context, request["text"]), flush=True)
    else:
        print(*[number for each in request["steps"] for number in step(context, *each)], flush=True)
