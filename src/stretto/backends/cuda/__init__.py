"""The CUDA back end: kernels that are traced to PTX, and NVIDIA's driver through ctypes."""
