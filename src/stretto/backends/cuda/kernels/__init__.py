"""The CUDA kernels, in the vector language. Each is a frozen dataclass whose trace is one thread.

`terms.py` has the values that kernels read, and `outputs.py` the forms in which they write.
"""
