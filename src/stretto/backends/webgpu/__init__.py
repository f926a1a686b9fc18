"""The GPU back end: WGSL through wgpu, for Vulkan, Metal and Direct3D 12."""
