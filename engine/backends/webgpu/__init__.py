"""The WebGPU back end, for Vulkan, Metal and DirectX 12."""
