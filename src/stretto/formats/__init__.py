"""Reading GGUF files, and the declarations of weight formats and KV cache formats."""
