"""What all WebGPU kernels share: the device, its buffers, and the assembly of WGSL source."""

from ringlet.backends.common.lowering import Lowerings

lowers = Lowerings("ringlet.backends.webgpu")
