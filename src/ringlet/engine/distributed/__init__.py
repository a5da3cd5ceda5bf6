"""Pipeline parallelism: stages of a model that run in other processes."""
