"""WGSL for each op. Every index is an i32, and WebGPU keeps each access within its buffer."""
