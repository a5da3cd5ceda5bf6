"""Pipeline parallelism over processes. Rank 0 has the scheduler, the last layers and the LM head."""
