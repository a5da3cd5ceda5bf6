"""A model as a typed graph: tracing, fusion passes and the memory plan. It knows no device. Private."""
