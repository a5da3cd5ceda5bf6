"""A file for each public function, in three parts: the function, which checks its arguments; a functional
form over plain tensors, registered with `torch.library`; and its gradient. Private."""
