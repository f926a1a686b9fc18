"""A resumable grid of benchmarks, and its charts."""
