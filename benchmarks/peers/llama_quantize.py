"""`llama_quantize.py SOURCE FORMAT TARGET`: every matrix of a GGUF file in that format, the embedding too."""

import ctypes
import os
import sys

import gguf
import llama_cpp as llama

source, format, target = sys.argv[1:]
kind, draft = gguf.GGMLQuantizationType[format.upper()], f"{target}.draft"
llama.set_verbose(False)
options = llama.llama_model_quantize_default_params()
options.ftype, options.pure = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind.name}"), True
options.token_embedding_type = options.output_tensor_type = kind
if llama.llama_model_quantize(source.encode(), draft.encode(), ctypes.byref(options)):
    sys.exit(f"llama.cpp cannot quantise {source}")
if others := [each.name for each in gguf.GGUFReader(draft).tensors if len(each.shape) > 1 and each.tensor_type != kind]:
    sys.exit(f"llama.cpp did not put {others[0]} in {format}")
os.replace(draft, target)
