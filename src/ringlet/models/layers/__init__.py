"""The layers that architectures share, and their access to a file's tensors and metadata."""
