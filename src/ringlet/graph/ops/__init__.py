"""The declarations of the ops. Each back end lowers them to its own kernels."""
