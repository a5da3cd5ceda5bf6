"""llama.cpp's further samplers, in NumPy on the host. A request that sets none is sampled on the device."""

from ringlet.engine.sampling.chain import SamplerChain

__all__ = ["SamplerChain"]
