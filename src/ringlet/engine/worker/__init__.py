"""Runs the scheduler's steps on the back ends."""
