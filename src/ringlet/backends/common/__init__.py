"""What the back ends that keep their buffers in PyTorch tensors share."""
