"""A folder as transformers saves it: config.json, tokenizer.json and safetensors. It may be on the Hub."""
