"""What the families' recipes share, which turn a Hugging Face config into GGUF keys and tensors."""
