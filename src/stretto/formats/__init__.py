"""GGUF files and the declarations of weight formats."""
