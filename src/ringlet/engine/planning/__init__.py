"""Decides, before any weight is loaded, what runs on which device and how its memory is divided."""
