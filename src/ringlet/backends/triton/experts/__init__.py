"""The routing and the matmuls of a mixture of experts."""
