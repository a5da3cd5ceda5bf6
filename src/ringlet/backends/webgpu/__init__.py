"""The WebGPU back end: WGSL kernels, which `wgpu` runs through Metal, Vulkan or DirectX 12."""
