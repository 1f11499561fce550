"""GGUF, llama.cpp's format, in which one file holds a model's settings, tokenizer and weights."""
