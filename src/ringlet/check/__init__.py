"""Proof on the machine at hand: every op's cases, run, mutated, or compiled for other GPUs. Private."""
