"""Kernels, written in the vector language."""
