"""llama.cpp as a reference, where `make peers` has built it."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

import numpy as np

LLAMA = Path(__file__).parents[3] / ".peers" / "llama"
IS_BUILT = (LLAMA / "installed").exists()
_F32 = 0


@functools.cache
def library():
    os.environ["LLAMA_CPP_LIB_PATH"] = str(LLAMA / "build" / "bin")
    sys.path.append(str(LLAMA))
    import llama_cpp

    llama_cpp.set_verbose(False)
    return llama_cpp


@contextlib.contextmanager
def _model(path, is_vocabulary=False):
    llama = library()
    options = llama.llama_model_default_params()
    options.vocab_only = is_vocabulary
    model = llama.llama_model_load_from_file(bytes(path), options)
    assert model, f"llama.cpp cannot load {path}"
    try:
        yield model
    finally:
        llama.llama_model_free(model)


def tokens(path, texts):
    llama, results = library(), []
    with _model(path, is_vocabulary=True) as model:
        for data in map(str.encode, texts):
            out = (llama.llama_token * (3 * len(data) + 8))()
            count = llama.llama_tokenize(llama.llama_model_get_vocab(model), data, len(data), out, len(out), True, True)
            results.append(out[:count])
    return results


def logits(path, prompt):
    """After the prompt's last token, with a cache of float32."""
    llama = library()
    options = llama.llama_context_default_params()
    options.n_threads = options.n_threads_batch = 1
    options.type_k = options.type_v = _F32
    options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    with _model(path) as model:
        context, array = llama.llama_init_from_model(model, options), (llama.llama_token * len(prompt))(*prompt)
        assert not llama.llama_decode(context, llama.llama_batch_get_one(array, len(prompt)))
        count = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        result = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (count,)).copy()
        llama.llama_free(context)
    return result


def quantize(source, target, mix):
    llama = library()
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{mix}"), 1
    assert not llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options))
    return target
