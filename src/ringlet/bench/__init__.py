"""Measuring speed as llama-bench does, and running llama-bench itself beside it. Private."""
