"""`llama_quantize.py SOURCE FORMAT TARGET`: every matrix of a GGUF file in that format, the embedding too.

A FORMAT that names a mixture, such as q4_k_m, gives llama.cpp's own choice for each matrix.
"""

import ctypes
import os
import sys

import gguf
import llama_cpp as llama

source, format, target = sys.argv[1:]
kind, draft = gguf.GGMLQuantizationType.__members__.get(format.upper()), f"{target}.draft"
llama.set_verbose(False)
options = llama.llama_model_quantize_default_params()
options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{format.upper()}")
if kind:
    options.pure, options.token_embedding_type, options.output_tensor_type = True, kind, kind
if llama.llama_model_quantize(source.encode(), draft.encode(), ctypes.byref(options)):
    sys.exit(f"llama.cpp cannot quantise {source}")
matrices = [each for each in gguf.GGUFReader(draft).tensors if len(each.shape) > 1] if kind else []
if others := [each.name for each in matrices if each.tensor_type != kind]:
    sys.exit(f"llama.cpp did not put {others[0]} in {format}")
os.replace(draft, target)
