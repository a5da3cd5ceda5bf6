"""Matmuls by packed and by float weights."""
