"""The CPU back end: fused kernels, one native call a step."""
