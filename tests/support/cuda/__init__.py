"""A stand-in for NVIDIA's driver, whose launches run in the PTX interpreter."""
