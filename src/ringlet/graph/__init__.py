"""Traces a model once, rewrites it by rules, plans its memory, and replays it. Private."""
