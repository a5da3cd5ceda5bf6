"""A model's layers, divided among processes. Rank 0 has the scheduler, the last layers and the head."""
