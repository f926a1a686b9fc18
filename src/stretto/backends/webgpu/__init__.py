"""The WebGPU back end: WGSL shaders through wgpu, on Vulkan, Metal and Direct3D 12."""
