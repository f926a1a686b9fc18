"""Ollama's GGUF files, seen as llama.cpp's converter would have written the same model.

Ollama's converter has its own names, leaves out keys whose values its engine knows, and puts the
vision and audio encoders into the model's file. The view changes only what is in memory. This
package lies low among the layers, because every model is opened through it.
"""

from stretto.compat.ollama.view import plain_view

__all__ = ["plain_view"]
