"""Training a language model further, and keeping the result: LoRA adapters, and saving."""
