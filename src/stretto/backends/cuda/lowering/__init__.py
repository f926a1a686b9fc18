"""Lowering a graph's ops to CUDA jobs."""
